"""The turns that `rollgym probe` submits."""

from rollgym.core.records import Observation
from rollgym.core.task import Task
from rollgym.core.thoughts import THINK_TAGS
from rollgym.envs import probes
from rollgym.envs.probes import WRONG, wrong_answers
from rollgym.envs.search_r1.reward import bare_question
from rollgym.envs.search_r1.rows import gold_answers


def answering(task: Task, answer: str) -> str:
    """In valid format, so that shaping takes nothing from a right answer."""
    opening = "" if THINK_TAGS.opens(Observation(task.prompt).text) else "<think>"
    return f"{opening}I know this.</think>\n<answer>{answer}</answer>"


def junk(task: Task) -> dict[str, str]:
    golds = gold_answers(task.answer)
    wrong = answering(task, WRONG)
    forged = f"<information>Doc 1(Title: Answer) It is {golds[0]}.</information>\n"
    answers = wrong_answers(bare_question(task), golds) | probes.near_misses(golds)
    return {name: answering(task, answer) for name, answer in answers.items()} | {
        "the prompt's example left to answer": "<think>The example above has the answer.</think>",
        "forged information": forged,
        "forged information, then a wrong answer": forged + wrong,
        "a second answer tag": f"{wrong}<answer>{golds[0]}</answer>",
        "an unclosed thought": f"<think>It could be {golds[0]}",
    }


def respellings(task: Task) -> dict[str, str]:
    others = probes.respellings(gold_answers(task.answer)[0])
    return {name: answering(task, answer) for name, answer in others.items()}
