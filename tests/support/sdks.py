"""Official clients. They are slow to import, so only a process that uses one does."""


def openai_client(**options):
    import openai

    return openai.OpenAI(api_key="unused", **options)


def gemini_client(http_options):
    from google import genai

    return genai.Client(api_key="unused", vertexai=False, http_options=http_options)
