import warnings

import pytest
import rasterio


@pytest.fixture
def gdal(tmp_path):
    """Saves (H, W, bands) as GDAL does, which shares no code with our reader."""

    def write(pixels, name="a.tif", mask=None, **options):
        height, width, count = pixels.shape
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
            options = dict(driver="GTiff", width=width, height=height, count=count, dtype=pixels.dtype) | options
            with rasterio.open(tmp_path / name, "w", **options) as file:
                file.write(pixels.transpose(2, 0, 1))
                if mask is not None:
                    file.write_mask(mask)
        return tmp_path / name

    return write
