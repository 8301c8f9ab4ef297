import pytest

from rollgym import InputError, Message, Observation, Rendered, ToolEnv, make_env

PASSAGE = "Ann has figs. She has three."
WHOLE = f"{PASSAGE}\n\nHow many?"
SYSTEM = "You are a careful tutor."
DOCUMENTS = [["Figs", ["Ann has figs.", " She has three."]]]


def text(task):
    return Observation(task.prompt).text


@pytest.mark.parametrize(
    "row",
    [
        {"context": PASSAGE},
        {"Passage": PASSAGE},
        {"story": PASSAGE, "context": PASSAGE},
        {"context": [PASSAGE]},
        {"context": str({"contexts": [PASSAGE], "labels": ["RESULTS"]})},
        {"question": None, "prompt": [{"role": "user", "content": "How many?"}], "context": PASSAGE},
        {"question": WHOLE, "context": PASSAGE},
        {"question": PASSAGE, "input": "How many?"},
        {"prompt": PASSAGE},
        {"prompt": PASSAGE + "\n\n{question}"},
    ],
    ids=str,
)
def test_all_of_the_problem_is_in_the_prompt_once(read, row):
    assert text(read(answer="3", **row)) == WHOLE


@pytest.mark.parametrize(
    "row",
    [
        {"context": None, "input": ""},
        {"context": "N/A", "input": "<noinput>"},
        {"context": 4096, "article": "https://figs.test/3"},
        {"input": "User: How many?\nAssistant:"},
        {"context": DOCUMENTS, "supporting_facts": [["Figs", 0]]},
        {"prompt": "How many?", "question": "Wie viele?"},
        {"prompt": "How many?", "question": None, "query": "SELECT count(*) FROM figs"},
    ],
    ids=str,
)
def test_nothing_else_is_added(read, row):
    assert text(read(answer="3", **row)) == "How many?"


def test_an_input_that_the_question_has_by_chance_is_added(read):
    assert text(read(question="Multiply by 2.", input=2, answer="4")) == "Multiply by 2.\n\n2"


def test_a_system_message_is_followed_by_the_question(read):
    task = read(prompt=[{"role": "system", "content": SYSTEM}], answer="3")
    assert task.prompt == (Message("system", SYSTEM), Message("user", "How many?"))


def test_a_prompt_that_rows_share_is_an_instruction_whatever_its_words():
    prompt = "Can you solve this, as 1 + 1 gives 2?"
    rows = [{"prompt": prompt, "question": asked, "answer": 3} for asked in ("Solve 1 + 2.", "Add 0 and 3.")]
    [task] = make_env("math").read_tasks(rows, limit=1)
    assert text(task) == f"{prompt}\n\nSolve 1 + 2."


def test_a_rendered_prompt_that_lacks_its_context_is_refused(read):
    with pytest.raises(InputError, match="lacks the row's column 'context'"):
        read(prompt=Rendered("How many?"), context=PASSAGE, answer="3")


@pytest.mark.parametrize("context", [DOCUMENTS, {"title": ["Figs"], "sentences": [DOCUMENTS[0][1]]}])
def test_titled_documents_are_shown_only_where_the_model_cannot_search(context):
    rows = [{"question": "How many?", "context": context, "answer": "3"}]
    prompts = [task.prompt for env in ("search-r1", "math") for task in make_env(env).read_tasks(rows)]
    assert prompts == ["How many?", f"Figs\n{WHOLE}"]


def test_a_context_that_the_environment_reads_itself_is_not_added():
    class Own(ToolEnv):
        async def grade(self, answer):
            return answer in self.task.extra["context"]

    [task] = make_env(Own).read_tasks([{"question": "How many?", "context": PASSAGE}])
    assert (task.prompt, task.extra) == ("How many?", {"context": PASSAGE})


@pytest.mark.parametrize(
    ("last", "is_kept"),
    [("So \\boxed{3}.", False), ("She has 3.", False), ("```\nprint(1)\n```", False), ("Step 13:", True)],
)
def test_a_conversation_loses_its_solution_but_not_a_prefill(read, last, is_kept):
    messages = [{"role": "user", "content": "How many?"}, {"role": "assistant", "content": last}]
    assert (last in text(read(messages=messages, answer=3))) == is_kept


def test_an_instruction_and_the_text_around_a_table_are_part_of_the_problem(read):
    task = read(instruction="Modulo 5.", pre_text=["Above."], table="a | b", post_text=["Below."], answer=3)
    assert text(task) == "Above.\n\na | b\n\nBelow.\n\nModulo 5.\n\nHow many?"
