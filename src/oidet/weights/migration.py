"""Reading checkpoints of format 1, which kept one flat list of settings for all three models."""

from typing import Any

from oidet.parts import OURS

_PYRAMID = ("short_side", "channels", "first_level", "anchor_scale")
_ARGUMENTS = {
    "faster_rcnn": (*_PYRAMID, "long_side", "hidden", "anchor_samples", "proposals", "roi_samples"),
    "retinanet": (*_PYRAMID, "long_side", "head_convs"),
    "ssd": _PYRAMID,
}


def upgraded(content: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's content with the entries of format 2 added, if it lacks them. Its `format`
    stays 1, since the identity that it holds is still in the old terms."""
    about = content["oidet"]
    if about["format"] > 1:
        return content
    old, sampled = about["model"], about.get("supervision", {}).get("sampled_classes")
    backbone = {OURS: old["backbone"]}
    if old["backbone"] != "vgg16":
        backbone["frozen"] = old["frozen"]
    network = {
        OURS: old["name"],
        "classes": len(about["classes"]["ids"]),
        "backbone": backbone,
        "loss": {OURS: "federated", "sampled_classes": sampled} if old["federated"] else None,
        **{key: old[key] for key in _ARGUMENTS[old["name"]]},
    }
    test = {key: old[key] for key in ("score_threshold", "soft_nms", "flip")}
    about = about | {"network": network, "test": test, "predicts_ancestors": old["federated"]}
    states = content.get("callbacks", {})
    if "Supervisor" in states:
        states["SkippedData"] = states.pop("Supervisor")
    return content | {"oidet": about}
