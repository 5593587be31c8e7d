from tests.support.images import base_image  # noqa: F401
