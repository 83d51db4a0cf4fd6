"""How fast River adapts the shipped model to habits that it never saw: the `strange` part of suite 2.

python -m benchmarks.online_learning

Jobs run one after another. Each node that is blamed gets a sweep, whose verdict is a label for later jobs.
"""

from laggard.detectors.model import load_model, logit
from laggard.detectors.model.online import adapt
from laggard.evaluation.cases import suite_cases
from laggard.evaluation.examples import examples_from
from laggard.evaluation.training import as_labels, strongest
from laggard.schema.config import Config
from laggard.schema.progress import no_progress

LABELS = 50


def blamed(examples, model):
    best = strongest(examples, model)
    return best.filter(best["log_odds"] >= logit(model.threshold))


def main(examples):
    base = model = load_model(None)
    jobs, labels = examples.partition_by("run", maintain_order=True), []
    while jobs and len(labels) < LABELS:
        swept = blamed(jobs.pop(0), model).drop("log_odds", "faulty")
        labels = (labels + as_labels(swept, base))[:LABELS]
        adapted = adapt(base, labels)
        model = adapted.model if adapted.helps else base
    print(f"Progressive validation: {adapted.text()}.")
    for name, each in (("shipped", base), ("adapted", model)):
        faulty = [is_faulty for job in jobs for is_faulty in blamed(job, each)["faulty"]]
        print(
            f"{name}, on the {len(jobs)} later jobs: {faulty.count(False)} false alarms, {sum(faulty)} found"
        )


if __name__ == "__main__":
    main(examples_from(suite_cases(2, "strange"), Config(), no_progress).candidates)
