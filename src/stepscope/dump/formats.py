"""The names of the memory layouts, as CANN numbers them."""

_NAMES = """
NCHW NHWC ND NC1HWC0 FRACTAL_Z NC1C0HWPAD NHWC1C0 FSR_NCHW FRACTAL_DECONV C1HWNC0
FRACTAL_DECONV_TRANSPOSE FRACTAL_DECONV_SP_STRIDE_TRANS NC1HWC0_C04 FRACTAL_Z_C04 CHWN
DECONV_SP_STRIDE8_TRANS HWCN NC1KHKWHWC0 BN_WEIGHT FILTER_HWCK
LOOKUP_LOOKUPS LOOKUP_KEYS LOOKUP_VALUE LOOKUP_OUTPUT LOOKUP_HITS C1HWNCoC0 MD NDHWC FRACTAL_ZZ
FRACTAL_NZ NCDHW DHWCN NDC1HWC0 FRACTAL_Z_3D CN NC DHWNC FRACTAL_Z_3D_TRANSPOSE FRACTAL_ZN_LSTM
FRACTAL_Z_G RESERVED ALL NULL ND_RNN_BIAS FRACTAL_ZN_RNN YUV YUV_A NCL FRACTAL_Z_WINO C1HWC0
"""
_BY_NUMBER = dict(enumerate(_NAMES.split()))

ORDERS = {4: ("NCHW", "NHWC", "HWCN"), 5: ("NCDHW", "NDHWC", "DHWCN")}
TARGETS = ("auto", *ORDERS[4], *ORDERS[5], "ND", "raw")


def format_name(number: int) -> str:
    return _BY_NUMBER.get(number, f"FORMAT_{number}")


def parse_target(text: str) -> str:
    for target in TARGETS:
        if target.lower() == str(text).strip().lower():
            return target
    raise ValueError(f"format is {text!r}, expected one of {', '.join(TARGETS)}")
