"""Compiles a regex to a DFA that finds the match a backtracking engine would find.

A DFA state is a list of NFA nodes in the order in which backtracking would try them. When one
of them matches, those after it are dropped, and those before it may still find a longer match.
A match is reported on reading the character after it, which is all that `(?!\\S)` needs.
"""

from dataclasses import dataclass, field
from functools import cache, cached_property

import numpy as np
from numpy.typing import NDArray

from raytok.compiler import unicode
from raytok.compiler.regex import Ahead, Atom, Chain, Choice, Node, Repeat
from raytok.errors import EngineError

DEAD, START = 0, 1
"""States."""

END = 0
"""The class of the end of the text."""

MAX_CLASSES = 64
MAX_TRANSITIONS = 4096

Flags = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Automaton:
    classes: NDArray[np.uint8]
    """The class of each code point. No atom tells two characters of one class apart."""
    next_state: NDArray[np.uint16]
    """By state and class."""
    matched: Flags
    """By state and class: whether a match ends just before this character."""

    @cached_property
    def sync_pairs(self) -> Flags:
        """By classes a and b: whether a scanner restarts between them, whatever came before."""
        return np.asarray((self.next_state[self.next_state] == DEAD).all(axis=0))

    @property
    def cuttable_pairs(self) -> Flags:
        """The sync pairs where the end of the text, in place of b, would give the same matches."""
        after_a = self.matched[self.next_state]
        return np.asarray(self.sync_pairs & (after_a == after_a[..., [END]]).all(axis=0))

    @property
    def opens_match(self) -> Flags:
        """By class: whether an attempt that starts with it succeeds, whatever follows."""
        return np.asarray(self.matched[self.next_state[START]].all(axis=1))


@dataclass(eq=False)
class _NfaNode:
    """Reads or looks ahead if it has a `test`; else forks; the one with nowhere to go matches."""

    test: Atom | Ahead | None = None
    targets: list["_NfaNode"] = field(default_factory=list)


@cache
def compile_regex(tree: Node) -> Automaton:
    atoms: dict[Atom, None] = {}
    start = _build_nfa(tree, _NfaNode(), atoms)
    classes, class_atoms = _classify(list(atoms))

    states: list[tuple[_NfaNode, ...]] = [(), (start,)]
    next_state, matched = [], []
    for state in states:  # grows as new states are found
        for matching_atoms in class_atoms:
            target, is_match = _step(state, matching_atoms)
            if target not in states:
                states.append(target)
            next_state.append(states.index(target))
            matched.append(is_match)
        if len(states) * len(class_atoms) > MAX_TRANSITIONS:
            raise EngineError(f"its regex needs more than {MAX_TRANSITIONS} transitions")
    shape = len(states), len(class_atoms)
    return Automaton(
        classes, np.array(next_state, np.uint16).reshape(shape), np.reshape(matched, shape)
    )


def _build_nfa(tree: Node, then: _NfaNode, atoms: dict[Atom, None]) -> _NfaNode:
    """The node that runs `tree` and goes on to `then`. Collects the atoms on the way."""
    match tree:
        case Atom() | Ahead():
            atoms[tree if isinstance(tree, Atom) else tree.atom] = None
            return _NfaNode(tree, [then])
        case Chain(parts):
            for part in reversed(parts):
                then = _build_nfa(part, then, atoms)
            return then
        case Choice(options):
            return _NfaNode(targets=[_build_nfa(option, then, atoms) for option in options])
        case Repeat(body, least, most, lazy):
            entry = then
            for _ in range(1 if most is None else most - least):
                fork = _NfaNode()
                again = _build_nfa(body, fork if most is None else entry, atoms)
                fork.targets = [then, again] if lazy else [again, then]
                entry = fork
            return _build_nfa(Chain((body,) * least), entry, atoms)


def _classify(atoms: list[Atom]) -> tuple[NDArray[np.uint8], list[set[Atom]]]:
    """The class of each code point, and the atoms that each class matches."""
    classes = np.ones(unicode.CODE_POINTS, np.uint8)
    class_atoms: list[set[Atom]] = [set(), set()]  # END, and everything else
    for atom in atoms:
        halves = classes * 2 + unicode.members(atom.source)
        present = [END, *np.flatnonzero(np.bincount(halves))]
        if len(present) > MAX_CLASSES:
            raise EngineError(f"its regex tells more than {MAX_CLASSES} kinds of character apart")
        class_atoms = [class_atoms[half // 2] | ({atom} if half % 2 else set()) for half in present]
        classes = np.searchsorted(present, np.arange(256)).astype(np.uint8)[halves]
    return classes, class_atoms


def _step(state: tuple[_NfaNode, ...], atoms: set[Atom]) -> tuple[tuple[_NfaNode, ...], bool]:
    """The state after a character that matches `atoms`, and whether a match ended before it."""
    survivors: dict[_NfaNode, None] = {}
    pending, seen = list(reversed(state)), set()
    while pending:
        node = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        if not node.targets:
            return tuple(survivors), True
        if isinstance(node.test, Atom):
            if node.test in atoms:
                survivors[node.targets[0]] = None
        elif node.test is None or (node.test.atom in atoms) != node.test.negated:
            pending.extend(reversed(node.targets))
    return tuple(survivors), False
