"""Where `whynan` and `python -m whynan` begin."""

from whynan.base.isolation import isolate


def main() -> None:
    isolate()
    from whynan import cli

    cli.main()


if __name__ == "__main__":
    main()
