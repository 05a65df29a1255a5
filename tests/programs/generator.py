"""Writes seeded multi-stream tensor programs that are right under PyTorch's allocator.

That allocator promises little, so a program may lean on all of it:

- A new tensor lies in fresh memory, or in that of tensors dropped earlier that were made on the
  same stream. Whoever writes it first must follow their work, but may arrange that at any time:
  before the drop, after it, or before the allocation.
- Work on a stream given to record_stream needs no such care.
- No stream is made to wait, and the host waits only when memory is short.

Vector clocks track what each stream follows, and a wait is written only where one is needed.
`python generator.py SEED` prints a program. A step is a word, the name of a tensor or a graph, the
current stream, and a number. What it does not use is 0.

    limit - - BYTES             the first step; 0 for none
    new TENSOR STREAM WORDS     a tensor of 64-bit words
    try TENSOR STREAM WORDS     the same, but if memory runs out, its steps are left out
    fill TENSOR STREAM VALUE
    check TENSOR STREAM VALUE
    record TENSOR STREAM        record_stream
    drop TENSOR STREAM
    wait - STREAM OTHER
    stall - STREAM              a few milliseconds of work
    block - STREAM              a kernel that runs until that of the next `unblock` has
    unblock - STREAM
    sync - STREAM               the host waits for it
    trim                        empty_cache
    capture GRAPH STREAM        then `end`, `replay` and `discard`, with the same arguments
"""

import itertools
import random
import sys
from dataclasses import dataclass, field

MIB = 1 << 20
# Stream 0 is the default one, and the last is an ExternalStream.
STREAMS = range(5)
CAPTURABLE = STREAMS[1:-1]
MOST_LIVE, TIGHT_LIMIT, LARGEST = 480 * MIB, 576 * MIB, 128 * MIB
MOST_TENSORS, MOST_GRAPHS = 12, 2
GRAPH_BYTES = 128 * MIB


def no_work():
    return [0] * len(STREAMS)


def joined(*clocks):
    return [max(positions) for positions in zip(no_work(), *clocks, strict=True)]


@dataclass(eq=False)
class Tensor:
    name: int
    stream: int
    size: int
    used: list  # the work that a writer must follow, as a position on each stream
    written: list = field(default_factory=no_work)  # and that a reader must
    value: int = 0
    recorded: set = field(default_factory=set)


@dataclass(eq=False)
class Graph:
    memory: Tensor  # stands for all of its private pool
    inputs: list
    outputs: list


class Streams:
    """Tensors and the order of work on them: a program's, or that inside one capture."""

    def __init__(self, chance, steps, names, streams):
        self.chance, self.steps, self.names, self.streams = chance, steps, names, streams
        self.follows = {stream: no_work() for stream in STREAMS}
        self.dropped = {stream: no_work() for stream in STREAMS}  # work on a stream's old tensors
        self.tensors = []

    def say(self, word, name=0, stream=0, number=0):
        self.steps.append((word, name, stream, number))

    def any_stream(self):
        return self.chance.choice(self.streams)

    def any_size(self, largest):
        return 8 * self.chance.randint(1, self.chance.choice([MIB // 4, *[largest] * 4]) // 8)

    def lacks(self, stream, work):
        return [other for other in STREAMS if work[other] > self.follows[stream][other]]

    def wait(self, stream, other):
        self.say("wait", 0, stream, other)
        self.follows[stream] = joined(self.follows[stream], self.follows[other])

    def order(self, stream, work):
        while lacking := self.lacks(stream, work):
            self.wait(stream, self.chance.choice(lacking))

    def queue(self, stream):
        """One more piece of work."""
        self.follows[stream][stream] += 1
        return [self.follows[stream][stream] * (other == stream) for other in STREAMS]

    def write(self, tensor, stream):
        self.order(stream, tensor.used)
        tensor.used = tensor.written = self.queue(stream)

    def read(self, tensor, stream):
        self.order(stream, tensor.written)
        tensor.used = joined(tensor.used, self.queue(stream))

    def fill(self, tensor, stream):
        self.write(tensor, stream)
        tensor.value = len(self.steps)
        self.say("fill", tensor.name, stream, tensor.value)

    def check(self, tensor, stream):
        self.read(tensor, stream)
        self.say("check", tensor.name, stream, tensor.value)

    def new(self, size, stream, writer, word="new"):
        if self.chance.random() < 0.7:
            self.order(writer, self.dropped[stream])
        tensor = Tensor(next(self.names), stream, size, self.dropped[stream])
        self.say(word, tensor.name, stream, size // 8)
        self.fill(tensor, writer)
        self.tensors.append(tensor)
        return tensor

    def new_anywhere(self, size):
        stream = self.any_stream()
        self.new(size, stream, self.chance.choice([stream, self.any_stream()]))

    def use(self, tensor):
        stream = self.chance.choice([tensor.stream, self.any_stream(), self.any_stream()])
        if self.chance.random() < 0.6:
            self.say("stall", 0, stream)
        if self.chance.random() < 0.3:
            self.fill(tensor, stream)
        self.check(tensor, stream)
        if stream != tensor.stream and self.chance.random() < 0.4:
            self.say("record", tensor.name, stream)
            tensor.recorded.add(stream)

    def drop(self, tensor, current):
        self.say("drop", tensor.name, current)
        self.tensors.remove(tensor)
        covered = joined(*(self.follows[stream] for stream in tensor.recorded))
        left = [at * (at > done) for at, done in zip(tensor.used, covered, strict=True)]
        self.dropped[tensor.stream] = joined(self.dropped[tensor.stream], left)

    def finish_with(self, tensor):
        self.use(tensor)
        if self.chance.random() < 0.25:
            self.order(tensor.stream, tensor.used)
        self.drop(tensor, self.chance.choice([tensor.stream, self.any_stream()]))


class Program(Streams):
    def __init__(self, seed, limit):
        super().__init__(random.Random(seed), [], itertools.count(1), STREAMS)
        self.limit = limit
        self.graphs = []
        self.blocked = self.unblocker = None  # the work that cannot end yet, and who will let it
        self.room = 0  # what can be allocated meanwhile without making memory short
        self.say("limit", number=limit)

    def unused_bytes(self):
        return MOST_LIVE - sum(t.size for t in self.tensors + [g.memory for g in self.graphs])

    def loose_tensors(self):
        return [t for t in self.tensors if not any(t in graph.inputs for graph in self.graphs)]

    def wait(self, stream, other):
        if stream == self.unblocker and not self.lacks(other, self.blocked):
            self.unblock()
        super().wait(stream, other)

    def block(self):
        if self.limit:
            self.trim()
        self.unblock()
        stream, self.unblocker = self.chance.sample(STREAMS, 2)
        self.say("block", 0, stream)
        self.blocked = self.queue(stream)
        self.room = self.unused_bytes()

    def unblock(self):
        if self.blocked:
            self.say("unblock", 0, self.unblocker)
        self.blocked = self.unblocker = None

    def trim(self):
        self.unblock()
        self.say("trim")

    def sync(self):
        self.unblock()
        stream = self.any_stream()
        self.say("sync", 0, stream)
        done = self.follows[stream]
        self.follows = {other: joined(clock, done) for other, clock in self.follows.items()}

    def make_room(self, size):
        while self.unused_bytes() < size or len(self.tensors) >= MOST_TENSORS:
            if self.loose_tensors():
                self.finish_with(self.chance.choice(self.loose_tensors()))
            else:
                self.discard()

    def make(self):
        size = self.any_size(LARGEST)
        self.make_room(size)
        self.room -= size
        if self.limit and self.room < 0:
            self.unblock()
        self.new_anywhere(size)

    def touch(self):
        if loose := self.loose_tensors():
            self.chance.choice([self.use, self.finish_with])(self.chance.choice(loose))

    def capture(self):
        if len(self.graphs) == MOST_GRAPHS:
            self.discard()
        self.make_room(GRAPH_BYTES)
        self.unblock()
        if self.limit:  # as torch.cuda.graph does: no allocator can wait for memory in a capture
            self.trim()
        origin, side = self.chance.sample(CAPTURABLE, 2)
        inputs = self.chance.sample(self.tensors, min(2, len(self.tensors)))
        graph = Graph(Tensor(next(self.names), origin, GRAPH_BYTES, no_work()), inputs, [])
        self.graphs.append(graph)
        inside = Streams(self.chance, self.steps, self.names, [origin, side])
        self.say("capture", graph.memory.name, origin)
        self.say("wait", 0, side, origin)
        for tensor in inputs:
            self.say("check", tensor.name, inside.any_stream(), tensor.value)
        for _ in range(4):
            inside.new_anywhere(inside.any_size(GRAPH_BYTES // 8))
            if self.chance.random() < 0.7:
                inside.finish_with(self.chance.choice(inside.tensors))
        self.beside_a_capture(graph, inside.streams)
        self.say("wait", 0, origin, side)
        self.say("end", graph.memory.name, origin)
        graph.outputs = inside.tensors
        self.replay(graph)

    def beside_a_capture(self, graph, capturing):
        """Nothing here may wait for a stream, which may be capturing. Memory may run out."""
        for stream in (stream for stream in STREAMS if stream not in capturing):
            if self.chance.random() < 0.4 and self.loose_tensors():
                tensor = self.chance.choice(self.loose_tensors())
                self.drop(tensor, stream)
                # devpool keeps such a tensor for the graph, in case the graph reads it.
                graph.memory.size += tensor.size * (tensor.stream in capturing)
            if not self.lacks(stream, self.dropped[stream]):
                tensor = self.new(self.any_size(2 * LARGEST), stream, stream, "try")
                self.check(tensor, stream)
                self.drop(tensor, stream)

    def replay(self, graph=None):
        if not self.graphs:
            return
        self.unblock()
        graph, stream = graph or self.chance.choice(self.graphs), self.any_stream()
        self.say("stall", 0, stream)
        for work in (graph.memory.used, *(tensor.written for tensor in graph.inputs)):
            self.order(stream, work)
        self.say("replay", graph.memory.name, stream)
        for tensor in graph.outputs:
            self.say("check", tensor.name, stream, tensor.value)
        self.write(graph.memory, stream)
        for tensor in graph.inputs:
            self.read(tensor, stream)

    def discard(self):
        if self.graphs:
            self.unblock()
            graph = self.graphs.pop(0)
            for tensor in graph.outputs:
                self.say("drop", tensor.name)
            self.say("discard", graph.memory.name)


def generate(seed, length=120):
    """A program's steps. Odd seeds have a tight limit."""
    program = Program(seed, TIGHT_LIMIT * (seed % 2))
    weights = {
        program.make: 50,
        program.touch: 30,
        program.block: 5,
        program.unblock: 2,
        program.sync: 3,
        program.trim: 1,
        program.capture: 2,
        program.replay: 4,
        program.discard: 1,
    }
    for action in program.chance.choices(list(weights), list(weights.values()), k=length):
        action()
    program.make_room(MOST_LIVE)
    program.unblock()
    return program.steps


def text_of(steps):
    return "".join(" ".join(map(str, step)) + "\n" for step in steps)


if __name__ == "__main__":
    print(text_of(generate(int(sys.argv[1]))), end="")
