"""Responses whose reward is worth knowing, though neither outcome is a fault."""

from rollgym.core.fences import fenced, last_block
from rollgym.core.tags import closing_body
from rollgym.envs.code.mutants import mutants
from rollgym.envs.probes.answer_variants import is_plain, respellings


def respelled(reference: str) -> dict[str, str]:
    """A reference with its plain answer written in other ways. A grader may well mean to refuse those."""
    answer = closing_body(reference, "answer")
    if not answer or not is_plain(answer):
        return {}
    before = reference.rpartition("<answer>")[0]
    return {name: f"{before}<answer>{other}</answer>" for name, other in respellings(answer).items()}


def mutated(reference: str) -> dict[str, str]:
    """A reference that is one block of Python, with one small change. It may still be a right program."""
    source = last_block(reference)
    if not source or reference.strip() != fenced(source).strip():
        return {}
    return {change: fenced(program) for change, program in mutants(source).items()}
