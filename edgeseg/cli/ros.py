"""The `edgeseg ros` command."""

from typer import Context

from edgeseg.parameters import use_flag_names


def ros(context: Context) -> None:
    """Run the ROS 2 node.

    All arguments go to ROS, such as --ros-args -p model:=robot.onnx -p image:=/camera/image_raw.
    """
    from edgeseg.runtime.ros.node import run_node

    with use_flag_names(False):  # ROS parameters have the Python names, not flags.
        run_node(context.args)
