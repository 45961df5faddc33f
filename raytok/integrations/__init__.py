"""raytok inside other programs: vLLM, transformers, and anything that speaks HTTP."""

from raytok.forks import importing


def patch_transformers() -> None:
    """From now on, `AutoTokenizer` returns tokenizers that raytok runs. No id changes.

    It is for libraries that load their own, and needs the extra `transformers`.
    """
    with importing:
        from raytok.integrations.transformers import patch
    patch()
