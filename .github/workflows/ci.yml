name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    # The tests make namespaces, and the Soft-RoCE guest boots Debian's kernel.
    container:
      image: node:20-bookworm
      options: --privileged
    strategy:
      fail-fast: false
      matrix:
        # The stages of `npm run test:all`.
        script:
          - lint
          - test
          - test:releases
          - test:rdm
          - test:libfabric2
          - test:newest-node
          - test:valgrind
          - test:verbs
          - test:package
    steps:
      - uses: actions/checkout@v4
        with:
          # The last release is taken from history.
          fetch-depth: 0
      - uses: dtolnay/rust-toolchain@stable
        with:
          components: clippy, rustfmt
      - uses: mamba-org/setup-micromamba@v2
      - run: git config --global --add safe.directory '*' && apt-get update
      - run: npm run ${{ matrix.script }}

  build:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-node@v4
        with:
          node-version: 20
      - uses: dtolnay/rust-toolchain@stable
      - uses: mamba-org/setup-micromamba@v2
      - run: npm run package
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.runner }}
          path: release/*.tgz

  test-binaries:
    needs: build
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
        node: [20, 24]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
        with:
          path: source
      - uses: actions/setup-node@v4
        with:
          node-version: ${{ matrix.node }}
      - uses: actions/download-artifact@v4
        with:
          name: ${{ matrix.runner }}
      - name: Run the data-path tests on the installed tarballs
        run: |
          cp -r source/__test__ .
          echo '{ "ava": { "files": ["__test__/fabric/*"], "workerThreads": false, "timeout": "3m" } }' > package.json
          npm install --ignore-scripts ./*.tgz ava@7
          npx ava --serial

  release:
    if: startsWith(github.ref, 'refs/tags/v')
    needs: [check, test-binaries]
    runs-on: ubuntu-latest
    permissions:
      contents: write
      id-token: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-node@v4
        with:
          node-version: 24
      - uses: dtolnay/rust-toolchain@stable
      - uses: actions/download-artifact@v4
        with:
          path: release
          merge-multiple: true
      - name: Publish, the platform packages first
        env:
          CARGO_REGISTRY_TOKEN: ${{ secrets.CARGO_REGISTRY_TOKEN }}
          GH_TOKEN: ${{ github.token }}
        run: |
          main=./release/weftnet-${GITHUB_REF_NAME#v}.tgz
          test -f "$main"
          for tarball in ./release/weftnet-linux-*.tgz "$main"; do npm publish --provenance --access public "$tarball"; done
          cargo publish --locked --package weftnet-libfabric-sys --package weftnet
          gh release create "$GITHUB_REF_NAME" --generate-notes release/*.tgz
