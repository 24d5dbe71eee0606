"""Ascend NPU, through torch_npu."""
