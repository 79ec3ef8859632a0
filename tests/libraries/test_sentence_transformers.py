import transformers
from sentence_transformers import SentenceTransformer, util
from tiny_models import TEXTS, bert, tokenizer


def test_encoding_searching_and_saving(pytorch):
    bert(pytorch, transformers.BertModel).save_pretrained("encoder")
    tokenizer().save_pretrained("encoder")
    SentenceTransformer("./encoder").save("model")
    model = SentenceTransformer("./model")
    vectors = model.encode(TEXTS, batch_size=2, normalize_embeddings=True)
    query = model.encode("a good film", convert_to_tensor=True)
    hits = util.semantic_search(query, vectors, top_k=2)
    pytorch.check([vectors, model.similarity(vectors, vectors), hits])
