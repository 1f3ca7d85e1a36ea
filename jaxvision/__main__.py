"""`python -m jaxvision` is the `jaxvision` command."""

from jaxvision.cli.main import main

if __name__ == "__main__":
    main()
