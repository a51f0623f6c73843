//! UCX's settings: ours, the application's, the environment's, and Dask's switches.

use ucx_comm::{ContextBuilder, Scope, SetBy, Setting, Transport};

use super::*;

/// The setting in force for connections between hosts.
fn setting<'a>(context: &'a Context, name: &str) -> Option<&'a Setting> {
    let mut settings = context.ucx().settings().iter();
    settings.find(|setting| setting.name == name && setting.scope != Scope::SharedMemory)
}

fn builder() -> ContextBuilder {
    Link::SharedMemory.builder()
}

#[test]
fn the_loaded_ucx_is_described() {
    let context = builder().build().unwrap();
    assert!(context.ucx().version() >= (1, 18, 0));
    assert!(context.ucx().path().is_file());
}

#[test]
fn the_environment_beats_the_application_which_beats_the_library() {
    const NAME: &str = "TCP_TX_SEG_SIZE";
    let asker = Role::new(async |parent, value: Option<String>| {
        let builder = value.into_iter().fold(builder(), |b, value| b.ucx_option(NAME, &value));
        let context = builder.build().unwrap();
        let setting = setting(&context, NAME).unwrap();
        parent.tell((setting.value.to_lowercase(), format!("{:?}", setting.set_by)));
    });
    run(async {
        let unset = asker.env_remove("UCX_TCP_TX_SEG_SIZE");
        let set = asker.env("UCX_TCP_TX_SEG_SIZE", "16k");
        for (role, option, value, set_by) in [
            (&unset, None, "64k", SetBy::Library),
            (&unset, Some("32k"), "32k", SetBy::Application),
            (&set, Some("32k"), "16k", SetBy::Environment),
        ] {
            let answer: (String, String) = role.spawn(option.map(Into::into)).hear().await;
            assert_eq!(answer, (value.into(), format!("{set_by:?}")));
        }
    });
}

#[test]
fn a_users_ucx_tls_rules_out_shared_memory() {
    let client = Role::new(async |parent, ()| {
        let endpoint = parent.connect(&builder().build().unwrap()).await;
        assert_usable(&endpoint).await;
        parent.meet().await;
    });
    run(async {
        let context = builder().build().unwrap();
        for allowed in ["tcp", "^sm", "^posix,sysv"] {
            let peer = client.env("UCX_TLS", allowed).spawn(());
            let endpoint = peer.accept(&context).await;
            assert_eq!(endpoint.transports().host(), Transport::Tcp, "{allowed}");
            assert_usable(&endpoint).await;
            peer.meet().await;
        }
    });
}

#[test]
fn a_bad_ucx_option_is_refused_by_name() {
    let error = builder().ucx_option("RNDV_SCHEME", "sideways").build().unwrap_err();
    assert_error(&error, ErrorKind::InvalidInput, &["RNDV_SCHEME", "sideways"]);
}

#[test]
fn dasks_switches_choose_transports() {
    for (builder, expected) in [
        (builder().tcp(true), &["tcp"][..]),
        (builder().tcp(true).cuda_copy(true), &["cuda_copy", "tcp"]),
        // As in Dask, this switch does nothing by itself.
        (builder().cuda_copy(true), &["^sm"]),
        (builder().nvlink(true), &["cuda_copy", "cuda_ipc", "tcp"]),
        (builder().infiniband(true), &["rc", "tcp"]),
    ] {
        let context = builder.build().unwrap();
        let mut transports: Vec<_> = setting(&context, "TLS").unwrap().value.split(',').collect();
        transports.sort();
        assert_eq!(transports, expected);
    }
}

#[test]
fn dasks_tcp_switch_carries_data() {
    Pair::new().only(Link::Tcp).configure(|_| builder().tcp(true).shared_memory(false)).run(
        async |here| assert_usable(&here.endpoint).await,
        async |there| assert_usable(&there.endpoint).await,
    );
}
