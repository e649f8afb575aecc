"""Launch the edgeseg node.

ros2 launch examples/edgeseg.launch.py image:=/camera/image_raw model:=robot.onnx
"""

from launch import LaunchDescription
from launch.actions import DeclareLaunchArgument
from launch.substitutions import LaunchConfiguration
from launch_ros.actions import Node
from launch_ros.parameter_descriptions import ParameterValue

ARGUMENTS = {
    "image": (str, "image", "The camera's topic."),
    "model": (str, None, "A model file or an engine."),  # No default, so it is required.
    "backend": (str, "auto", "The back end, as for `edgeseg run --backend`."),
    "input_range": (str, "", "LOW:HIGH or auto, for 16-bit images; by default the model's."),
    "compressed": (bool, "false", "Whether the topic carries CompressedImage."),
    "confidence": (bool, "false", "Publish ~/confidence."),
    "use_sim_time": (bool, "false", "Take the time from /clock."),
}


def generate_launch_description() -> LaunchDescription:
    declarations = [
        DeclareLaunchArgument(name, default_value=default, description=description)
        for name, (_, default, description) in ARGUMENTS.items()
    ]
    parameters = {
        name: ParameterValue(LaunchConfiguration(name), value_type=value_type)
        for name, (value_type, _, _) in ARGUMENTS.items()
    }
    # With no package, the executable is found on the PATH.
    node = Node(executable="edgeseg", arguments=["ros"], parameters=[parameters], output="screen")
    return LaunchDescription([*declarations, node])
