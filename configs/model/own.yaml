# A super-resolution network of your own; model._target_=my_module.Net chooses this.
_target_: ???
scale: 2
