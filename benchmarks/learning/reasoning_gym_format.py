"""How much of the gain in docs/environments.md is the answer's format: the untrained model, given that format.

Each reply is started for the model as "19 + 43 =", which is how the trained model replies.
"""

from transformers import AutoModelForCausalLM, AutoTokenizer

from umbel import ReasoningGym

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = {"role": "system", "content": "You are a calculator."}


def main():
    task = ReasoningGym("chain_sum", min_terms=2, max_terms=2, max_digits=2, instruction="")
    rows = task.rows("test")
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    texts = [
        tokenizer.apply_chat_template([SYSTEM, *row["prompt"]], tokenize=False, add_generation_prompt=True)
        + f"{row['problem']['entry']['metadata']['expression']} ="
        for row in rows
    ]
    batch = tokenizer(texts, return_tensors="pt", padding=True)
    ids = model.generate(**batch, max_new_tokens=5, do_sample=False)[:, batch.input_ids.shape[1] :]
    replies = [text.split("\n")[0] for text in tokenizer.batch_decode(ids, skip_special_tokens=True)]
    print(f"{sum(task.reward(replies, [row['problem'] for row in rows])):g} of {len(rows)} are correct.")


if __name__ == "__main__":
    main()
