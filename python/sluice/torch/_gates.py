"""The names of the activations that a GEMM's epilogue can apply."""

import sluice

GATES = {
    "swiglu": sluice.GateFunction.SwiGLU,
    "geglu": sluice.GateFunction.GeGLU,
    "geglu-tanh": sluice.GateFunction.GeGLUTanh,
    "clamped-swiglu": sluice.GateFunction.ClampedSwiGLU,
}
UNGATED = {"relu2": sluice.GateFunction.ReLU2}
ACTIVATIONS = GATES | UNGATED
