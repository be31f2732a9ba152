"""hotloop's ops: Triton kernels on CUDA, plain PyTorch on the CPU."""

from hotloop.ops.attention import *
from hotloop.ops.experts import *
from hotloop.ops.gemm import *
from hotloop.ops.kv_cache import *
from hotloop.ops.layers import *
from hotloop.ops.sampling import *
