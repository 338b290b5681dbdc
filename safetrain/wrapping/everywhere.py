"""The names under which release d013172 has pickled the GradScaler of a script that it ran."""

from safetrain.scaling.scaler import GradScaler

CudaGradScaler = CpuGradScaler = GradScaler
