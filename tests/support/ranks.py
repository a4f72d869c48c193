"""Processes that form a gloo group on loopback, kept between tests because they start slowly."""

import logging
import multiprocessing.connection
import os
import pickle
import socket
import traceback
from datetime import timedelta

TIME_LIMIT = 240  # seconds; a rank that takes longer hangs


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def _serve(rank, size, port, pipe):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()}, GLOO_SOCKET_IFNAME="lo")
    import lightning  # noqa: F401  (it sets its log levels on import)
    import torch

    from lightning_hstats.outputs import images

    images.draw = lambda subject: None
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", timeout=timedelta(seconds=TIME_LIMIT))
    while job := pipe.recv_bytes():
        try:
            function, args, kwargs = pickle.loads(job)
            reply = pickle.dumps((True, function(*args, **kwargs)))
        except BaseException:
            reply = pickle.dumps((False, traceback.format_exc()))
        pipe.send_bytes(reply)


class RankPool:
    def __init__(self, size):
        self.size, self.processes, self.pipes = size, [], []

    def run(self, function, *args, **kwargs):
        if not self.processes:
            self._start()
        for pipe in self.pipes:
            pipe.send_bytes(pickle.dumps((function, args, kwargs)))
        results = {}
        try:
            while waiting := [pipe for pipe in self.pipes if pipe not in results]:
                ready = multiprocessing.connection.wait(waiting, TIME_LIMIT)
                assert ready, "a rank hangs"
                for pipe in ready:
                    fine, results[pipe] = pickle.loads(pipe.recv_bytes())
                    assert fine, f"rank {self.pipes.index(pipe)} raised:\n{results[pipe]}"
        except BaseException:
            self.close()
            raise
        return [results[pipe] for pipe in self.pipes]

    def _start(self):
        context, port = multiprocessing.get_context("spawn"), free_port()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            self.pipes.append(ours)
            self.processes.append(context.Process(target=_serve, args=(rank, self.size, port, theirs), daemon=True))
            self.processes[-1].start()

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.pipes = [], []
