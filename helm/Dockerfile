# An image like that of `cargo xtask dist`, for those who would rather build it in a container.
# From the top of the repository: docker build -f helm/Dockerfile -t localhost/holdfast:0.1.0 .
FROM rust:1.95.0-bookworm AS build
RUN rustup component add rust-src
WORKDIR /src
COPY . .
RUN cargo build --locked --release -p lb-agent
RUN install -D target/release/lb-agent /image/usr/bin/lb-agent \
 && install -D -m 644 -t /image/usr/share/licenses/holdfast LICENSE-APACHE LICENSE-MIT \
 && ldd target/release/lb-agent | grep -o '/[^ ]*' | xargs cp --dereference --parents -t /image

FROM scratch
COPY --from=build /image /
ENV PATH=/usr/bin
ENTRYPOINT ["lb-agent"]
CMD ["run"]
