from setuptools import find_namespace_packages, setup

# twisted.plugins must not have an __init__.py, and an editable install only keeps it when
# package_dir is given.
setup(
    packages=[*find_namespace_packages(include=["hairproxy*"]), "twisted.plugins"],
    package_dir={"": "."},
    package_data={"": ["py.typed", "*.html", "*.css", "*.js", "*.lua"]},
)
