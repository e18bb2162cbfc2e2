from twisted.application.service import ServiceMaker

hairproxy = ServiceMaker(
    "hairproxy", "hairproxy.service", "A gateway for GPU workers and their services.", "hairproxy"
)
