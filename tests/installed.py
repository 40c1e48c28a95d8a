"""Check an installed jax_infer, with nothing but its own dependencies. Run it from elsewhere."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path


def main():
    import byte_tokenizer

    import jax_infer
    from jax_infer import LLM, SamplingParams

    package = Path(jax_infer.__file__).parent
    assert package.is_relative_to(sys.prefix), f"{package} is not the installed package"
    assert (package / "py.typed").exists()

    with tempfile.TemporaryDirectory() as temporary:
        folder = shutil.copytree(
            Path(__file__).parent / "reference/tiny/llama", Path(temporary, "m")
        )
        byte_tokenizer.write(folder)
        cases = json.loads((folder / "expected.json").read_text())["cases"]
        llm, greedy = LLM(folder), SamplingParams(temperature=0)
        results = llm.generate([case["prompt_token_ids"] for case in cases], greedy)
        assert [r.outputs[0].token_ids for r in results] == [case["token_ids"] for case in cases]

        (result,) = llm.chat([{"role": "user", "content": "a </s>"}], greedy)
        assert result.prompt_token_ids[1:-2] == byte_tokenizer.ids("a </s>")
        command = [Path(sys.executable).with_name("jax-infer"), "generate", folder, "a </s>"]
        printed = subprocess.check_output(
            [*command, "--chat", "--temperature=0", "--max-tokens=16"]
        )
        assert printed.decode() == result.outputs[0].text + "\n"
    print(f"{package} generates the reference tokens")


if __name__ == "__main__":
    main()
