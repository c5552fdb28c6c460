"""sentence-transformers' trainer on pairs, with a tiny BERT that is made on the spot."""

import tempfile

import sentence_transformers as st
import transformers
from datasets import Dataset
from sentence_transformers.losses import MultipleNegativesRankingLoss

folder = tempfile.mkdtemp()
words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "red", "cat"]
transformers.BertTokenizer(vocab={w: i for i, w in enumerate(words)}).save_pretrained(folder)
config = transformers.BertConfig(num_hidden_layers=1, vocab_size=len(words))
transformers.BertModel(config).save_pretrained(folder)
model = st.SentenceTransformer(folder)
pairs = Dataset.from_list([{"anchor": "red " * n, "positive": "cat " * n} for n in range(1, 33)])
arguments = st.SentenceTransformerTrainingArguments(folder, num_train_epochs=1, report_to="none")
loss = MultipleNegativesRankingLoss(model)
st.SentenceTransformerTrainer(model, arguments, pairs, loss=loss).train()
model.encode(["red cat"] * 4)
