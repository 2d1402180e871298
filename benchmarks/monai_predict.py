"""MONAI's side of the prediction benchmark: python benchmarks/monai_predict.py NETWORK WEIGHTS INPUT OUT

NETWORK is `slices`, `volume-2d` or `volume-3d`. This script does not import btseg. Only the slice network is trained;
the volume networks keep their random weights, which take the same time.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai import transforms
from monai.data import Dataset, PILReader, ThreadDataLoader
from monai.inferers import SliceInferer
from monai.networks.nets import SegResNet, UNet
from PIL import Image

IMAGE_SIZE = 192
BATCH_SIZE = 16
MODALITIES = ("t1", "t1ce", "t2", "flair")
REGION_COUNT = 3
LOAD_AND_RESIZE = [
    transforms.LoadImage(
        PILReader(lambda image: image.convert("L"), reverse_indexing=False), ensure_channel_first=True
    ),
    transforms.Resize((IMAGE_SIZE, IMAGE_SIZE)),
]
PREPROCESSING = [*LOAD_AND_RESIZE, transforms.NormalizeIntensity()]


def build_unet(input_channel_count: int = 1, output_channel_count: int = 1) -> Any:
    """Build MONAI's standard U-Net, with the normalisation and memory format that are fastest on a CPU."""
    network = UNet(
        spatial_dims=2,
        in_channels=input_channel_count,
        out_channels=output_channel_count,
        channels=(16, 32, 64, 128, 256),
        strides=(2, 2, 2, 2),
        num_res_units=2,
        norm="batch",
        act="relu",
    )
    return network.to(memory_format=torch.channels_last)


def use_mixed_precision() -> Any:
    """Return a context that uses bfloat16 if the CPU supports it, as btseg's training does."""
    return torch.autocast("cpu", torch.bfloat16, enabled="avx512_bf16" in Path("/proc/cpuinfo").read_text())


def predict_slices(weights_path: Path, input_directory: Path, output_directory: Path) -> None:
    """Write a PNG mask for each image in `input_directory`."""
    network = build_unet().eval()
    network.load_state_dict(torch.load(weights_path))
    dataset = Dataset(sorted(input_directory.iterdir()), transforms.Compose(PREPROCESSING))
    for batch in ThreadDataLoader(dataset, batch_size=BATCH_SIZE, buffer_size=2):
        batch_logits = network(batch.as_tensor().contiguous(memory_format=torch.channels_last)).float()
        for logits, shape, filename in zip(batch_logits, batch.meta["spatial_shape"], batch.meta["filename_or_obj"]):
            width, height = shape.tolist()
            resized_logits = torch.nn.functional.interpolate(logits[None], (height, width), mode="bilinear")
            mask = (resized_logits[0, 0] > 0).numpy() * np.uint8(255)
            Image.fromarray(mask).save(output_directory / f"{Path(filename).stem}.png", compress_level=1)


def predict_volume(case_directory: Path, output_directory: Path, use_3d_network: bool) -> None:
    """Write one case's labels, with the U-Net slice by slice or with the 3D SegResNet of MONAI's BraTS tutorial."""
    paths = [next(case_directory.glob(f"*_{modality}.nii.gz")) for modality in MODALITIES]
    crop = transforms.CropForeground(k_divisible=16)
    normalize = transforms.NormalizeIntensity(nonzero=True, channel_wise=True)
    preprocess = transforms.Compose([transforms.LoadImage(ensure_channel_first=True), crop, normalize])
    image = preprocess([paths])[0]
    batch = image.as_tensor()[None]
    if use_3d_network:
        network = SegResNet(spatial_dims=3, init_filters=16, in_channels=len(MODALITIES), out_channels=REGION_COUNT)
        logits = network.eval()(batch)
    else:
        inferer = SliceInferer(spatial_dim=2, roi_size=image.shape[1:3], sw_batch_size=BATCH_SIZE)
        logits = inferer(batch, build_unet(len(MODALITIES), REGION_COUNT).eval())
    labels = image[:1]  # a view, which keeps the metadata that `crop.inverse` needs
    labels[:] = (logits[0] > 0).sum(0)
    save_image = transforms.SaveImage(output_directory, output_dtype=np.uint8, resample=False, print_log=False)
    save_image(crop.inverse(labels))


def main(network_name: str, weights_path: str, input_directory: str, output_directory: str) -> None:
    Path(output_directory).mkdir(parents=True, exist_ok=True)
    with torch.inference_mode(), use_mixed_precision():
        if network_name == "slices":
            predict_slices(Path(weights_path), Path(input_directory), Path(output_directory))
        else:
            predict_volume(Path(input_directory), Path(output_directory), use_3d_network=network_name == "volume-3d")


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    main(*sys.argv[1:])
