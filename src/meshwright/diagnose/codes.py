"""What a number, a message id or a constant's name means. One that is not known is said to be unknown."""

import functools
import re
from dataclasses import dataclass, replace

from meshwright.devices.ascend.codes import acl_codes, hccl_codes
from meshwright.diagnose.catalogue import Failure, by_name

_CANN_MODULES = {
    "E": "the runtime",
    "H": "ACL",
    "L": "the driver",
    "I": "HCCL",
    "J": "HCCP",
    "Z": "an operator",
    "K": "profiling",
    "3": "the AI CPU",
    "4": "fusion",
}
_TORCH_NPU_MODULES = {"00": "PTA", "01": "OPS", "02": "DIST", "03": "GRAPH", "04": "PROF", "99": "UNKNOWN"}
_TORCH_NPU_FAULTS = {
    "001": "an invalid parameter",
    "002": "an invalid type",
    "003": "an invalid value",
    "004": "an invalid pointer",
    "005": "an internal error",
    "006": "a memory error",
    "007": "an unsupported feature",
    "008": "a resource that was not found",
    "009": "a resource that is unavailable",
    "010": "a failed system call",
    "011": "a timeout",
    "012": "a lack of permission",
    "100": "only that an ACL call failed",
    "200": "only that an HCCL call failed",
    "300": "only that a call to the graph engine (GE) failed",
    "999": "only that the application raised an exception",
}
_RANGES = {"1": "a caller's mistakes", "2": "resources and support", "5": "internal and device faults"}
_LIBRARIES = {"hccl": "HCCL result", "cuda": "CUDA error", "nccl": "NCCL error", "exit": "exit code"}


@dataclass(frozen=True)
class Code:
    label: str
    """As logs have it, because the vendor's own headers disagree on some names."""
    name: str | None = None
    meaning: str | None = None
    known: bool = True
    failure: Failure | None = None

    def __str__(self) -> str:
        title = f"{self.label} ({self.name})" if self.name else self.label
        return f"{title}: {self.meaning}" if self.meaning else title


def acl_code(number: int) -> Code:
    label, failure = str(number), by_name().get(str(number))
    if status := acl_codes().get(number):
        return Code(label, *status, failure=failure)
    if failure:
        return Code(label, failure=failure)
    guess = ""
    if len(label) == 6 and label[0] in _RANGES:
        guess = f" Among Ascend's, {label[0]}xxxxx is for {_RANGES[label[0]]}."
        guess += " Those of the graph engine and the aclnn operators are not listed."
    return Code(label, meaning=f"unknown code.{guess}", known=False)


def small_code(library: str, number: int) -> Code:
    """A result of HCCL, CUDA or NCCL, or an exit code."""
    label, failure = f"{_LIBRARIES[library]} {number}", by_name().get(f"{library} {number}")
    if library == "hccl" and (status := hccl_codes().get(number)):
        return Code(label, *status, failure=failure)
    return Code(label, failure=failure) if failure else Code(label, meaning="unknown code.", known=False)


def message_id(label: str) -> Code:
    """CANN's `EL0004`: error or warning, a module, and four digits."""
    what = "warning" if label[0] == "W" else "error"
    source = _CANN_MODULES.get(label[1])
    origin = f"CANN {what}" + (f" from {source}" if source else "")
    if failure := by_name().get(label.lower()):
        return Code(label, meaning=f"a {origin}.", failure=failure)
    if label.endswith("9999"):
        return Code(label, meaning=f"a catch-all {origin}. Only the text after it tells anything.")
    return Code(label, meaning=f"unknown message id. By its form it is a {origin}.", known=False)


def torch_npu_code(label: str) -> Code:
    """torch_npu's `ERR00100`: a module, then a kind of fault."""
    module, fault = _TORCH_NPU_MODULES.get(label[3:5]), _TORCH_NPU_FAULTS.get(label[5:])
    if module is None or fault is None:
        return Code(label, meaning="unknown code. By its form it is torch_npu's.", known=False)
    return Code(label, module, f"torch_npu reports {fault}. The lines around it tell more.")


@functools.cache
def constants() -> dict[str, Code]:
    """By the names in the headers of ACL and HCCL."""
    codes = [*map(acl_code, acl_codes()), *(small_code("hccl", number) for number in hccl_codes())]
    return {str(code.name): code for code in codes}


def look_up(word: str) -> list[Code]:
    """All that a code can mean, as a small number is several libraries'. Empty if it has no code's form."""
    word = word.strip().strip(":,.()[]'\"")
    upper = word.upper()
    if re.fullmatch(r"-?[0-9]{1,18}|0X[0-9A-F]{1,16}", upper):
        number = int(upper, 16 if "X" in upper else 10)
        if number >> 24 == 5:  # HCCL's errNo has the module above the result
            return [small_code("hccl", number & 0xFFFF)]
        codes = [acl_code(number), *(small_code(library, number) for library in _LIBRARIES)]
        return [code for code in codes if code.known] or [replace(codes[0], label=word)]
    if small := re.fullmatch(
        r"(HCCL|CUDA|NCCL|EXIT)(?:[ _]?(?:ERROR|RESULT|CODE))*[ :=_]*(-?[0-9]{1,9})", upper
    ):
        return [small_code(small[1].lower(), int(small[2]))]
    if re.fullmatch(r"[EW][A-Z0-9][0-9]{4}", upper):
        return [message_id(upper)]
    if re.fullmatch(r"ERR[0-9]{5}", upper):
        return [torch_npu_code(upper)]
    if upper in constants():
        return [constants()[upper]]
    if failure := by_name().get(word.lower()):
        return [Code(word, failure=failure)]
    if re.fullmatch(r"(ACL_|HCCL_|CUDA_?ERROR|NCCL\w*ERROR|CU[A-Z]+_STATUS_)\w*|[A-Z]{1,4}[0-9]{3,}", upper):
        return [Code(word, meaning="unknown code.", known=False)]
    return []


def look_up_all(text: str) -> list[Code]:
    """Empty unless the text is a code, or a list of nothing but codes."""
    each = [look_up(word) for word in text.replace(",", " ").split()]
    return look_up(text) or ([code for codes in each for code in codes] if all(each) else [])
