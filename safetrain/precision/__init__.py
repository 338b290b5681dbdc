"""The precision core: policy, operator table, weight copy, kernels and loss scale."""
