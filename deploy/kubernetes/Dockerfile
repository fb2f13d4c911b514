# After `make deb` on Debian 12: docker build -f deploy/kubernetes/Dockerfile -t IMAGE build
FROM debian:bookworm-slim
COPY gradkv_*.deb /tmp/
RUN apt-get update && apt-get install -y --no-install-recommends /tmp/gradkv_*.deb \
    && rm -rf /var/lib/apt/lists/* /tmp/gradkv_*.deb
USER 7411
CMD ["gradkvd", "--help"]
