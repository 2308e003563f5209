"""`python -m runfold` is the `runfold` command."""

from runfold.cli import main

if __name__ == "__main__":
    main()
