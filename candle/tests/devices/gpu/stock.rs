//! Stateful models of candle-transformers, used in the obvious way.

use candle_core::{DType, Device, Result, Tensor};
use candle_transformers::models::whisper::{self, model::Whisper};
use graphpool_candle::{Graphs, Tree};

use crate::common::stock::{Decoder, FAMILIES, VOCABULARY, config, decoder};
use crate::common::weights::{Weights, random};
use crate::common::{assert_refused, row, tokens, values};

crate::tests![
    a_tree_gives_each_decoders_own_logits,
    a_capture_of_each_decoder_is_refused_within_a_screen,
    whispers_cached_audio_is_never_stale,
];

fn small(family: &str, device: &Device) -> Result<Decoder> {
    decoder(&config(family), Weights::default().builder(DType::F32, device))
}

fn a_tree_gives_each_decoders_own_logits(device: &Device) -> Result<()> {
    for (family, is_keyed_by_position) in
        FAMILIES.into_iter().flat_map(|one| [(one, false), (one, true)])
    {
        let (mut plain, mut wrapped, mut tree) =
            (small(family, device)?, small(family, device)?, Tree::new(device)?);
        for request in 0..8 {
            for (position, token) in tokens(request, 7, VOCABULARY).into_iter().enumerate() {
                let (input, key) =
                    (row(&[token], device)?, if is_keyed_by_position { position } else { 0 });
                let logits = match position {
                    0 => wrapped(&input, 0)?,
                    _ => tree.run(key, [&input], |x| Ok(vec![wrapped(&x[0], position)?]))?[0]
                        .lend()?,
                };
                let is_right = values(&logits)? == values(&plain(&input, position)?)?;
                assert!(
                    is_right,
                    "{family}, key {key}, request {request} at {position}: {:?}",
                    tree.stats()
                );
            }
        }
    }
    Ok(())
}

fn a_capture_of_each_decoder_is_refused_within_a_screen(device: &Device) -> Result<()> {
    for family in FAMILIES {
        let (mut model, token) = (small(family, device)?, row(&[1], device)?);
        model(&token, 0)?;
        let result = Graphs::new(device)?.capture("decode", || model(&token, 1));
        let text = result.expect_err(family).to_string();
        let is_helpful = text.contains("KvCache") && text.contains("stock.rs:");
        assert!(is_helpful && text.lines().count() <= 24, "{family}: {text}");
    }
    Ok(())
}

fn whispers_cached_audio_is_never_stale(device: &Device) -> Result<()> {
    let config = whisper::Config {
        num_mel_bins: 8,
        max_source_positions: 10,
        d_model: 24,
        encoder_attention_heads: 2,
        encoder_layers: 1,
        vocab_size: VOCABULARY,
        max_target_positions: 16,
        decoder_attention_heads: 2,
        decoder_layers: 2,
        suppress_tokens: Vec::new(),
    };
    let mut decoder =
        Whisper::load(&Weights::default().builder(DType::F32, device), config)?.decoder;
    let (text, mut tree, mut captured) = (row(&[1, 2, 3], device)?, Tree::new(device)?, None);
    for segment in 0..6 {
        let audio: Tensor = random(&segment.to_string(), (1, 10, 24), device)?;
        let expected = values(&decoder.forward(&text, &audio, true)?)?;
        for _ in 0..12 {
            let outputs =
                tree.run((), [&text, &audio], |x| Ok(vec![decoder.forward(&x[0], &x[1], false)?]))?;
            assert!(values(&outputs[0].lend()?)? == expected, "segment {segment}");
        }
        if let Some(graph) = &captured {
            assert_refused(graphpool_candle::Graph::replay(graph), "capture again");
            continue;
        }
        let (graph, output) =
            Graphs::new(device)?.capture("decode", || decoder.forward(&text, &audio, false))?;
        graph.replay()?;
        assert!(values(&output.lend()?)? == expected);
        captured = Some(graph);
    }
    assert!(tree.stats().replays > 36, "{:?}", tree.stats());
    Ok(())
}
