"""What DeepSpeed starts for each rank of a trial. It starts the training program again, under the agent."""

import json
import os
import sys


def main() -> None:
    node_folder = os.path.dirname(os.path.abspath(__file__))
    orders_path = os.path.join(os.path.dirname(os.path.realpath(node_folder)), "node.json")
    with open(orders_path, encoding="utf-8") as orders:
        command = json.load(orders)["own_program"]
    # DeepSpeed puts its own option before the words that follow this program in the script.
    arguments = sys.argv[1:]
    local_rank = [arguments.pop(0)] if arguments[0].startswith("--local_rank=") else []
    training = [sys.executable, "-u", arguments[0], *local_rank, *arguments[1:]]
    os.execv(command, [command, "enter", node_folder, *training])


main()
