"""The scheduler under random traffic, against a cache that records what each place holds."""

import random
from collections import Counter

import pytest

from meshwright.serving.pages import PADDING_PAGE
from meshwright.serving.scheduler import Limits, Scheduler, Sequence


def next_token(tokens):
    return hash(tuple(tokens)) % 3


def sequence(prompt, new=1, scores=False, **options):
    first = 0 if scores else len(prompt) - 1
    return Sequence(tokens=list(prompt), max_length=len(prompt) + new, first_logit=first, **options)


class Simulation:
    """A place holds the salt and all the tokens up to its own, which is what a key depends on."""

    def __init__(self, limits, runs_ahead):
        self.scheduler, self.runs_ahead, self.size = Scheduler(limits), runs_ahead, limits.page_size
        self.places, self.texts, self.logits, self.in_flight = {}, {}, {}, []
        self.open, self.finished = [], []

    def add(self, new):
        self.texts[new], self.logits[new] = list(new.tokens), [new.first_logit]
        self.open.append(new)
        self.scheduler.add(new)

    def remove(self, old):
        self.open.remove(old)
        self.scheduler.remove(old)

    def step(self):
        scheduler, limits = self.scheduler, self.scheduler.limits
        wanting = [each for each in scheduler.running if each.length < each.max_length]
        step = scheduler.schedule()
        assert {each.sequence for each in step} >= set(wanting) & set(scheduler.running), (
            "one was passed over"
        )
        if all(each.sequence.is_paged for each in step):
            assert sum(each.end - each.start for each in step) <= limits.tokens
            assert sum(each.logits for each in step) <= limits.logits
        unpaged = [each for each in scheduler.running if not each.is_paged]
        assert len(scheduler.running) <= limits.running and len(unpaged) <= limits.unpaged
        assert len(unpaged) == 1 or not any(each.runs_alone for each in unpaged)
        self.compute(step)
        self.collect()
        self.in_flight = [each.sequence for each in step if each.samples]
        if not self.runs_ahead:
            self.collect()
        held = {page for each in scheduler.running for page in each.pages}
        assert PADDING_PAGE not in held and len(held) + scheduler.pool.free == limits.pages, "a page is lost"

    def compute(self, step):
        users = Counter(page for each in self.scheduler.running for page in each.pages)
        written, is_packed = {}, any(each.end - each.start > 1 for each in step if each.sequence.is_paged)
        for each, start, end, _, _ in step:
            for position in range(start, end) if each.is_paged else ():
                place = self.place(each, position)
                assert place not in written, "two requests write to one place"
                assert users[place[0]] == 1 or is_packed, "it writes to a page that another reads"
                written[place] = (each.salt, *self.texts[each][: position + 1])
        self.places |= written
        for each, start, end, logits, samples in step:
            assert start < end <= len(self.texts[each])
            for position in range(end) if each.is_paged else ():
                assert self.places[self.place(each, position)] == (
                    each.salt,
                    *self.texts[each][: position + 1],
                )
            for position in range(end - logits, end):
                assert self.logits[each][-1] == position, "logits were skipped or repeated"
                self.logits[each].append(position + 1)
            self.texts[each] += [next_token(self.texts[each])] * samples

    def collect(self):
        for each in filter(self.open.__contains__, self.in_flight):
            each.append(self.texts[each][len(each.tokens)])
            if len(each.tokens) == each.max_length:
                self.remove(each)
                self.finished.append(each)
        self.in_flight = []

    def place(self, owner, position):
        return owner.pages[position // self.size], position % self.size


def random_sequence(generator, limits):
    longest = min(40, limits.pages * limits.page_size)
    length = generator.randint(1, longest - 1)
    prompt = [int(generator.random() < 0.1) for _ in range(length)]  # many share a prefix
    is_paged = generator.random() < 0.85
    return sequence(
        prompt,
        generator.randint(1, longest - length),
        scores=generator.random() < 0.2,
        is_paged=is_paged,
        runs_alone=not is_paged and generator.random() < 0.3,
        salt=generator.choice([b"", b"", b"", b"other"]),
    )


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_no_page_is_lost_or_written_twice_and_no_request_starves(runs_ahead):
    preemptions = reused = 0
    for seed in range(60):
        generator = random.Random(seed)
        running = generator.randint(1, 8)
        sizes = {
            "pages": generator.randint(3, 24),
            "page_size": generator.choice([1, 2, 4]),
            "running": running,
        }
        sizes |= {name: running + generator.randint(0, 12) for name in ("tokens", "logits")}
        run = Simulation(limits := Limits(unpaged=generator.randint(1, 3), **sizes), runs_ahead)
        heads = {}
        for step in range(150):
            # Arrivals never pause, and still the oldest of each kind ends within its own number of steps.
            if len(run.open) < 12:
                run.add(random_sequence(generator, limits))
            if generator.random() < 0.1:
                run.remove(generator.choice(run.open))
            run.step()
            if run.open:
                assert step - heads.setdefault(run.open[0], step) <= 2 * 40
        for _ in range(12 * 45):
            run.step()
        assert not run.open and run.scheduler.pool.free == limits.pages
        assert all(each.tokens == run.texts[each] for each in run.finished) and run.finished
        preemptions += run.scheduler.preemptions
        reused += sum(each.reused or 0 for each in run.finished)
    assert preemptions > 50 and reused > 1000


def simulation(**changes):
    sizes = {"pages": 8, "page_size": 4, "tokens": 16, "logits": 16, "running": 4, "unpaged": 1}
    return Simulation(Limits(**sizes | changes), runs_ahead=False)


def finished(run, *sequences):
    for each in sequences:
        run.add(each)
    while run.open:
        run.step()
    return [each.reused for each in sequences]


def test_a_long_prompt_is_cut_while_others_go_on():
    run, short, long = simulation(pages=20, tokens=8), sequence([1], 9), sequence([2] * 30)
    run.add(short), run.add(long)
    for step in range(1, 5):
        run.step()
        assert (len(short.tokens), long.computed) == (1 + step, 7 * step)


def test_full_pages_of_a_prefix_are_reused_but_never_its_last_token():
    run, prompt = simulation(), list(range(12))
    assert finished(run, sequence(prompt), sequence(prompt)) == [0, 8]
    assert finished(run, sequence([*prompt, 5]), sequence([9, *prompt[1:]])) == [12, 0]
    assert finished(run, sequence(prompt, scores=True)) == finished(run, sequence(prompt, salt=b"a")) == [0]


def test_the_least_recently_used_prefix_goes_first_and_from_its_end():
    run, (old, recent) = simulation(), ([value] * 13 for value in (1, 2))
    finished(run, sequence(old)), finished(run, sequence(recent)), finished(run, sequence([3] * 12))
    assert finished(run, sequence(recent)) == [12] and finished(run, sequence(old)) == [4]


def test_the_pages_of_a_spoilt_sequence_are_not_found_again():
    run, spoilt = simulation(), sequence([1] * 9, 5)
    run.add(spoilt), run.step(), run.open.clear()
    run.scheduler.remove(spoilt, is_spoilt=True)
    assert finished(run, sequence([1] * 9)) == [0]
