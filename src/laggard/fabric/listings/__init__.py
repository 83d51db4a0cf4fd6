"""A Clos from a file that lists its cabling. Each format has a module, and is recognised by its content."""

from pathlib import Path

from laggard.fabric.build import damage
from laggard.fabric.clos import Clos
from laggard.fabric.listings import host_table, ibnetdiscover, slurm
from laggard.fabric.listings.tiers import assumed_wiring
from laggard.fabric.settings import ListedSettings
from laggard.files.rows import located
from laggard.schema.text import read_text


def build_listed(settings: ListedSettings) -> Clos:
    path = Path(settings.path)
    text = read_text(path)
    if ibnetdiscover.recognises(text):
        wiring = ibnetdiscover.read_wiring(path, text, settings)
    else:
        if slurm.is_conf(text):
            tiers = slurm.read_conf(path, text)
        elif slurm.is_yaml(path, text):
            tiers = slurm.read_yaml(path, text, settings.topology)
        else:
            tiers = host_table.read_tiers(path, text)
        with located(path):
            wiring = assumed_wiring(settings, *tiers)
    fabric = Clos(wiring, settings.hash_seed)
    damage(fabric, settings)
    return fabric
