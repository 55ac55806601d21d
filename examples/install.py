"""One line moves pretrained networks to tapwise, and their predictions stay the same."""

import sys

import skimage.data
import timm
import torch
from PIL import Image
from timm.data import ImageNetInfo, create_transform, resolve_model_data_config

import tapwise.torch

MODELS = "convnext_atto.d2_in1k", "mobilenetv3_small_100.lamb_in1k"


@torch.inference_mode()
def main() -> None:
    for name in sys.argv[1:] or MODELS:
        model = timm.create_model(name, pretrained=True).eval()
        cat = create_transform(**resolve_model_data_config(model))(Image.fromarray(skimage.data.chelsea()))[None]
        before = model(cat)[0].topk(5).indices

        tapwise.torch.install()
        after = model(cat)[0].topk(5).indices
        tapwise.torch.uninstall()

        if not torch.equal(before, after):
            sys.exit(f"FAILED: the top five of {name} differ after install()")
        print(f"{name}: {ImageNetInfo().index_to_description(int(after[0]))}, and the same top five after install()")
    report = tapwise.torch.report()
    print(f"{report.own} calls ran on tapwise's kernels, {report.vendor} on the vendor's, {report.untouched} untouched")


if __name__ == "__main__":
    main()
