"""The process that the launcher starts for each rank of `meshwright generate`."""

from meshwright.hf.rank_process import importing, refusing
from meshwright.hf.request import Request


def main() -> None:
    request = Request.from_environment()
    with importing(request.quiet):
        from meshwright.hf.worker import generate
    with refusing():
        generate(request)


if __name__ == "__main__":
    main()
