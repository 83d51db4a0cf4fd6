import sys


def main() -> None:
    if sys.version_info < (3, 11):
        sys.exit("error: the laggard command needs Python 3.11. On 3.10, only `laggard.recorder` runs.")
    from laggard import cli
    from laggard.cli.memory import reuse_freed_memory

    reuse_freed_memory()
    cli.main()


if __name__ == "__main__":
    main()
