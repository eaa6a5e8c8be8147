from tests.fusion.conftest import on_the_cpu_for_an_h100

__all__ = ["on_the_cpu_for_an_h100"]
