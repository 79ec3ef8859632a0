"""Jittor's older path to the pooling layers of `nn`."""

from jitloom._jittor.nn import AdaptiveAvgPool1d as AdaptiveAvgPool1d
from jitloom._jittor.nn import AdaptiveAvgPool2d as AdaptiveAvgPool2d
from jitloom._jittor.nn import AdaptiveAvgPool3d as AdaptiveAvgPool3d
from jitloom._jittor.nn import AdaptiveMaxPool2d as AdaptiveMaxPool2d
from jitloom._jittor.nn import AdaptiveMaxPool3d as AdaptiveMaxPool3d
from jitloom._jittor.nn import AvgPool1d as AvgPool1d
from jitloom._jittor.nn import AvgPool2d as AvgPool2d
from jitloom._jittor.nn import AvgPool3d as AvgPool3d
from jitloom._jittor.nn import MaxPool1d as MaxPool1d
from jitloom._jittor.nn import MaxPool2d as MaxPool2d
from jitloom._jittor.nn import MaxPool3d as MaxPool3d
from jitloom._jittor.nn import MaxUnpool2d as MaxUnpool2d
from jitloom._jittor.nn import MaxUnpool3d as MaxUnpool3d
from jitloom._jittor.nn import Pool as Pool
from jitloom._jittor.nn import Pool3d as Pool3d
from jitloom._jittor.nn import avg_pool2d as avg_pool2d
from jitloom._jittor.nn import max_pool2d as max_pool2d
from jitloom._jittor.nn import max_pool3d as max_pool3d
from jitloom._jittor.nn import pool as pool
from jitloom._jittor.nn import pool2d as pool2d
from jitloom._jittor.nn import pool3d as pool3d
