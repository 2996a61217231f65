"""A real checkpoint with a known fault. It is downloaded from huggingface.co on first use."""

import pytest
from harness import assert_blames


@pytest.mark.slow
def test_flan_t5_overflows_float16(job):
    ran = job.run("""
        from transformers import AutoModelForSeq2SeqLM, AutoTokenizer
        tokenizer = AutoTokenizer.from_pretrained("google/flan-t5-small")
        model = AutoModelForSeq2SeqLM.from_pretrained("google/flan-t5-small").train()
        pair = tokenizer("Translate to French: It rains.", text_target="Il pleut.", return_tensors="pt")
        with torch.autocast("cpu", dtype=torch.float16):
            loss = model(**pair).loss  # guilty
        torch.amp.GradScaler("cpu").scale(loss).backward()
    """)
    assert_blames(ran, "precision", "mm")
    assert ran.finding["module"].endswith("DenseReluDense.wo")
    assert "modeling_t5.py" in ran.finding["library"]["file"]
