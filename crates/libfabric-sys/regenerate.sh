#!/usr/bin/env bash
# Rewrites src/bindings.rs. Needs bindgen-cli, libclang and the headers of libfabric 1.17 (Debian 12's libfabric-dev).
set -euo pipefail
cd "$(dirname "$0")"

types='fi_info|fid_(fabric|domain|ep|pep|eq|cq|av|mr|mem_monitor)|fi_(eq|cq)_(attr|err_entry)|fi_eq_cm_entry|fi_cq_data_entry|fi_msg(_rma|_tagged)?'
types+='|fi_context2|fi_av_attr|fi_wait_pollfd'
unused='fi_ops_(atomic|collective|cntr|poll|wait|av_set)|fid_(av_set|cntr|poll|wait|stx|mc|nic)'
unused+='|fi_(av_set|cntr|poll|wait|mr|atomic|collective)_attr'
constants='FI_(MAJOR|MINOR)_VERSION|FI_(MSG|RMA|READ|WRITE|RECV|SEND|REMOTE_(READ|WRITE|CQ_DATA)|SOURCE|NUMERICHOST)'
constants+='|FI_(COMPLETION|DELIVERY_COMPLETE|RX_CQ_DATA|ORDER_SA[SW])|FI_MR_(LOCAL|VIRT_ADDR|ALLOCATED|PROV_KEY)'
constants+='|FI_(GETWAIT|ENABLE|CONNREQ|CONNECTED|SHUTDOWN|SOCKADDR_IN6?|EAVAIL|ETRUNC)'
constants+='|FI_(INJECT|CLASS_MEM_MONITOR|PROTO_IWARP|PROTO_RDMA_CM_IB_RC)'
constants+='|FI_(TAGGED|CONTEXT2?|MR_ENDPOINT|PROV_ATTR_ONLY)'

bindgen headers.h --output src/bindings.rs \
  --rust-target 1.88 --rust-edition 2024 --use-core --with-derive-default --no-doc-comments --no-prepend-enum-name \
  --allowlist-type "$types" --opaque-type "$unused" --allowlist-var "$constants"
rustfmt --edition 2024 src/bindings.rs
