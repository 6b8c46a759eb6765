"""A stand-in for CANN: an operator library with its op-info file, the `tbe` package, and the two compilers.

`FAULTS`, as in `Relu=crash,atc=partial`, makes parts misbehave. Calls are noted in the file `CALLS` names.
"""

import json
import sys
import textwrap

FLOATS = "float16,float,bfloat16"
# Its module, inputs, and attributes with their types and defaults. "?" is optional and "*" dynamic.
OPERATORS = {
    "MatMulV2": (
        "mat_mul",
        "x1 x2 bias? offset_w?",
        {"offset_x": ("int", "0"), "transpose_x2": ("bool", "false"), "transpose_x1": ("bool", "false")},
    ),
    "Relu": ("relu", "x", {}),
    "Swish": ("swish", "x", {"scale": ("float", "1.0")}),
    "ConcatD": ("concat_d", "input_values*", {"concat_dim": ("int", None), "N": ("int", "1")}),
    "TransposeD": ("transpose_d", "x", {"perm": ("listInt", None)}),
}
DYNAMIC = ("Relu", "Swish")

COMMON = """
    import hashlib, json, os, pathlib, subprocess, sys, time

    def note(**fields):
        with open(os.environ["CALLS"], "a") as file:
            file.write(json.dumps(fields) + "\\n")

    def fault(name):
        return dict(each.split("=") for each in os.environ.get("FAULTS", "").split(",") if each).get(name)
"""
BUILD = """
    from tbe.common import platform
    from tbe.common.context import op_context

    def build(operator, module, arguments):
        name = arguments["kernel_name"]
        tuples = [key for key, value in arguments.items() if isinstance(value, tuple)]
        mode = op_context.get_context().mode
        note(operator=operator, module=module, soc=platform.soc, mode=mode, tuples=tuples, **arguments)
        print("compiling", name)
        if fault(operator) == "crash":
            os.kill(os.getpid(), 9)
        if fault(operator) == "raise":
            raise RuntimeError("E80012: the shape is not supported")
        if fault(operator) == "hang":
            note(helper=subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid)
            time.sleep(600)
        if fault(operator) == "silent":
            return
        binary = b"ELF" + name.encode()
        folder = pathlib.Path("kernel_meta")
        folder.mkdir()
        (folder / f"{name}.o").write_bytes(binary[: 3 if fault(operator) == "short" else None])
        result = {"binFileName": name, "binFileSuffix": ".o", "kernelName": f"{name}__kernel0"}
        result["sha256"] = hashlib.sha256(binary).hexdigest()
        (folder / f"{name}.json").write_text(json.dumps(result))
"""
TBE = {
    "platform.py": """
        def set_current_compile_soc_info(name):
            global soc
            soc = name
    """,
    "context/op_info.py": """
        class OpInfo:
            def __init__(self, op_name, op_type): ...
    """,
    "context/op_context.py": """
        entered = []

        class OpContext:
            def __init__(self, mode): self.mode = mode
            def __enter__(self): entered.append(self)
            def __exit__(self, *_): entered.pop()
            def add_op_info(self, info): ...

        def get_context(): return entered[-1]
    """,
}
TOOLS = {
    "op_compiler": """
        flags = dict(zip(sys.argv[1::2], sys.argv[2::2]))
        inputs = [json.loads(path.read_text()) for path in pathlib.Path(flags["-p"]).iterdir()]
        note(tool="op_compiler", soc=flags["-v"], kernels=len(inputs))
        keys = [json.dumps(each | {"bin_filename": ""}) for each in inputs]
        if len(set(keys)) < len(keys) or fault("op_compiler"):
            sys.exit("duplicate kernels")
        pathlib.Path(flags["-o"], f"static_kernel_{time.time_ns()}.run").write_text("package")
    """,
    "atc": """
        flags = dict(each.split("=", 1) for each in sys.argv[1:])
        inputs = json.loads(pathlib.Path(flags["--singleop"]).read_text())
        note(tool="atc", soc=flags["--soc_version"], kernels=len(inputs))
        for each in inputs[bool(fault("atc")) :]:
            pathlib.Path(flags["--output"], each["name"] + ".om").write_text(each["op"])
    """,
}


def write(path, *parts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(map(textwrap.dedent, parts)))
    return path


def install_library(root, operators=tuple(OPERATORS), package="impl", family="ascend910b", suffix=""):
    info = {}
    for operator in operators:
        module, inputs, attributes = OPERATORS[operator]
        entry = info[operator] = {"output0": {"name": "y", "dtype": FLOATS, "paramType": "required"}}
        names = [name.rstrip("?*") for name in inputs.split()]
        for index, (name, spelled) in enumerate(zip(names, inputs.split(), strict=True)):
            kind = {"?": "optional", "*": "dynamic"}.get(spelled[-1], "required")
            entry[f"input{index}"] = {"name": name, "dtype": FLOATS, "paramType": kind}
        entry |= {"attr": {"list": ",".join(attributes)}} if attributes else {}
        for name, (kind, default) in attributes.items():
            needed = (
                {"paramType": "optional", "defaultValue": default} if default else {"paramType": "required"}
            )
            entry[f"attr_{name}"] = {"type": kind, **needed}
        entry |= {"opFile": {"value": module}, "opInterface": {"value": module}} if "V2" in operator else {}
        entry |= {"dynamicCompileStatic": {"flag": "true"}} if operator in DYNAMIC else {}
        parameters = ", ".join(
            [*names, "y", *(name for name in attributes if name != "N"), "kernel_name='k'"]
        )
        function = f"def {module}({parameters}):\n    build({operator!r}, __name__, locals())\n"
        for folder in ("", "dynamic"):
            write(root / package / folder / f"{module}.py", COMMON, BUILD, function)
    write(root / f"config/{family}/aic-{family}-ops-info{suffix}.json", json.dumps(info))
    return root


def install_packages(folder):
    for name, source in TBE.items():
        write(folder / "tbe/common" / name, source)
    return folder


def install_tools(folder):
    for name, source in TOOLS.items():
        write(folder / name, f"#!{sys.executable}\n", COMMON, source).chmod(0o755)
    return folder
