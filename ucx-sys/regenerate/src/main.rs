//! `cargo run -p regenerate-bindings -- PREFIX` rewrites `ucx-sys/src/bindings.rs` from the
//! headers in `PREFIX/include`. It needs libclang.
//!
//! Give it the oldest supported UCX, so that nothing newer can be called by accident.

use std::error::Error;

const HEADERS: &str = "
#include <ucm/api/ucm.h>
#include <ucp/api/ucp.h>
#include <ucs/async/async_fwd.h>
#include <ucs/debug/debug.h>
#include <ucs/debug/log_def.h>
";

const FUNCTIONS: &[&str] = &[
    "ucm_((un)?set_event_handler|set_external_event)",
    "ucp_(get_version|init_version|cleanup|context_query|context_print_info)",
    "ucp_config_(read|modify|release)",
    "ucp_worker_(create|destroy|query|progress|arm|flush_nbx|get_efd|release_address|set_am_recv_handler)",
    "ucp_listener_(create|destroy|query|reject)",
    "ucp_conn_request_query",
    "ucp_ep_(create|query|close_nbx|flush_nbx)",
    "ucp_(am_send|tag_send|tag_recv|tag_msg_recv|stream_send|stream_recv|get|put)_nbx",
    "ucp_tag_probe_nb",
    "ucp_request_(cancel|free)",
    "ucp_mem_(map|unmap)",
    "ucp_(rkey_pack|rkey_buffer_release|ep_rkey_unpack|rkey_destroy)",
    "ucp_dt_create_generic",
    "ucs_(status_string|async_(modify|remove)_handler|debug_disable_signal|log_push_handler)",
];

const TYPES: &[&str] = &[
    "ucs_(log_func_rc|log_level|event_set_type)_t",
    "ucp_(feature|params_field|op_attr_t|send_am_flags|stream_recv_flags_t|dt_type|dt_iov_t)",
    "ucp_(context_attr|worker_attr|listener_attr|conn_request_attr|ep_attr)_field",
    "ucp_(worker|listener|ep|mem_map)_params_field",
    "ucp_(ep_params_flags_field|ep_close_flags_t|am_handler_param_field|am_recv_attr_t)",
];

fn main() -> Result<(), Box<dyn Error>> {
    let prefix = std::env::args()
        .nth(1)
        .ok_or("usage: regenerate-bindings PREFIX (the folder that holds UCX's include/)")?;
    bindgen::builder()
        .header_contents("ucx.h", HEADERS)
        .clang_arg(format!("-I{prefix}/include"))
        .allowlist_function(FUNCTIONS.join("|"))
        .allowlist_type(TYPES.join("|"))
        .allowlist_var("UCP_API_(MAJOR|MINOR)")
        // These differ between architectures; `lib.rs` supplies them.
        .blocklist_type("sockaddr.*|sa_family_t|_?_?socklen_t|.*va_list.*|FILE|_IO_.*|_*off(64)?_t")
        .raw_line("use super::{__va_list_tag, FILE, off_t, sockaddr, sockaddr_storage, socklen_t};")
        .dynamic_library_name("Api")
        .dynamic_link_require_all(true)
        .prepend_enum_name(false)
        .wrap_unsafe_ops(true)
        .generate_comments(false)
        .layout_tests(false)
        .derive_default(true)
        .generate()?
        .write_to_file(concat!(env!("CARGO_MANIFEST_DIR"), "/../src/bindings.rs"))?;
    Ok(())
}
