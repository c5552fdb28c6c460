"""torchvision's operators."""

from trainprobe.gpu.operators.indexing import gather, scatter
from trainprobe.gpu.operators.registry import register

register("*roi_* *deform_conv*", heavy=True)
register("torchvision::roi_* torchvision::ps_roi_*", time=gather)
register("torchvision::_*roi_*_backward", time=scatter)
register("torchvision::nms", waits=True)
