"""The `settings` rows. Only what is listed by name is recorded, so that no secret can be."""

import os
import platform
import sys
from collections.abc import Mapping

import torch

from laggard.recorder.errors import guarded
from laggard.recorder.files import Row
from laggard.recorder.identity import Identity

MAX_VALUE_CHARS = 200
_LIBRARIES = """
    accelerate datasets deepspeed flash_attn lightning megatron.core numpy peft pytorch_lightning
    transformer_engine transformers triton trl
"""
_VARIABLES = """
    CUBLAS_WORKSPACE_CONFIG CUDA_DEVICE_MAX_CONNECTIONS CUDA_LAUNCH_BLOCKING FI_EFA_USE_DEVICE_RDMA
    FI_PROVIDER GLOO_SOCKET_IFNAME MKL_NUM_THREADS NCCL_ALGO NCCL_BUFFSIZE NCCL_COLLNET_ENABLE
    NCCL_CROSS_NIC NCCL_CUMEM_ENABLE NCCL_DEBUG NCCL_IB_ADAPTIVE_ROUTING NCCL_IB_DISABLE NCCL_IB_GID_INDEX
    NCCL_IB_HCA NCCL_IB_QPS_PER_CONNECTION NCCL_IB_RETRY_CNT NCCL_IB_SL NCCL_IB_SPLIT_DATA_ON_QPS NCCL_IB_TC
    NCCL_IB_TIMEOUT NCCL_MAX_CTAS NCCL_MAX_NCHANNELS NCCL_MIN_CTAS NCCL_MIN_NCHANNELS NCCL_NET
    NCCL_NET_GDR_LEVEL NCCL_NET_PLUGIN NCCL_NSOCKS_PERTHREAD NCCL_NVLS_ENABLE NCCL_P2P_DISABLE
    NCCL_P2P_LEVEL NCCL_PROTO NCCL_PXN_DISABLE NCCL_SHM_DISABLE NCCL_SOCKET_IFNAME NCCL_SOCKET_NTHREADS
    NVIDIA_TF32_OVERRIDE OMP_NUM_THREADS PYTORCH_ALLOC_CONF PYTORCH_CUDA_ALLOC_CONF TOKENIZERS_PARALLELISM
    TORCH_COMPILE_DISABLE TORCH_DISTRIBUTED_DEBUG TORCH_NCCL_ASYNC_ERROR_HANDLING
    TORCH_NCCL_AVOID_RECORD_STREAMS TORCH_NCCL_BLOCKING_WAIT TORCH_NCCL_ENABLE_TIMING
    TORCH_NCCL_HIGH_PRIORITY TORCHDYNAMO_DISABLE
"""


@guarded("record the settings")
def setting_rows(who: Identity, backend: str | None, of_frameworks: Mapping[str, object]) -> list[Row]:
    """Rank 0 speaks for the job, and the first rank of each other node for that node."""
    local_rank = os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or "0"
    if who.rank == 0:
        settings = _of_node() | _of_job(who, backend) | dict(of_frameworks)
    else:
        settings = _of_node() if local_rank == "0" else {}
    return [
        {"name": name, "value": str(value)[:MAX_VALUE_CHARS], "rank": who.rank or None}
        for name, value in settings.items()
        if isinstance(value, str | int | float) and str(value).strip()
    ]


def _of_node() -> dict[str, object]:
    return {
        "python": platform.python_version(),
        "kernel": platform.release(),
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
        **(_of_gpu() or {}),
    }


@guarded("record the GPU's name and NCCL's version")
def _of_gpu() -> dict[str, object]:
    if not torch.cuda.is_initialized():
        return {}
    has_nccl = torch.distributed.is_nccl_available()
    return {
        "gpu": getattr(torch.cuda.get_device_properties(torch.cuda.current_device()), "name", None),
        "nccl": ".".join(map(str, torch.cuda.nccl.version())) if has_nccl else None,
    }


def _of_job(who: Identity, backend: str | None) -> dict[str, object]:
    return {
        "world_size": who.world_size,
        "backend": backend,
        "torch.deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
        "torch.anomaly_detection": torch.is_anomaly_enabled(),
        "torch.cudnn_benchmark": torch.backends.cudnn.benchmark,
        **{name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES.split()},
        **{name: os.environ.get(name) for name in _VARIABLES.split()},
    }
