// One connection as channels of frames: opens it, puts large frames together, and drops a peer that breaks the rules.
import { BufferPool } from '../common/buffers'
import { errorAt, WeftError } from '../common/errors'
import { Body } from './body'
import { FrameWriter } from './frame-writer'
import type { Link } from './link'
import {
  argumentOf,
  CONNECTION,
  channelOf,
  expect,
  FrameKind,
  kindOf,
  MAX_CONTROL_BYTES,
  MAX_UNFINISHED_FRAMES,
  readU32,
  u32,
} from './wire'

/** A pattern's end of one connection. It refuses a frame by throwing. */
export interface FrameHandler {
  /** The most bytes that a frame of this kind may have, or undefined if it carries no value or message. */
  maxBytesOf(kind: number): number | undefined
  /** Gets what the pattern has added to the peer's OPEN. */
  handleOpen(additions: Buffer): void
  handleFrame(kind: number, argument: number, channel: number, body: Buffer): void
  /** Called once, with no error if the close was graceful. The writer still has the frames that never left. */
  handleClose(error: Error | undefined): void
}

interface UnfinishedFrame {
  readonly kind: number
  readonly argument: number
  readonly body: Buffer
  filled: number
}

export class Multiplexer {
  readonly link: Link
  readonly writer: FrameWriter
  /** The largest value or message that the peer accepts, once it has opened. */
  peerMaxBytes = 0
  readonly #handler: FrameHandler
  readonly #unfinished = new Map<number, UnfinishedFrame>()
  readonly #unread = new BufferPool()
  #hasDeliveredSincePart = false
  #state: 'opening' | 'open' | 'closed' = 'opening'

  constructor(link: Link, handler: FrameHandler) {
    this.link = link
    this.#handler = handler
    this.writer = new FrameWriter(link, (reason) => link.soon(() => this.destroy(reason)))
  }

  open(maxBytes: number, additions: Uint8Array[] = []): void {
    this.writer.send(FrameKind.Open, 0, CONNECTION, new Body([u32(maxBytes), ...additions]))
  }

  /** For a frame that must wait for its reader. A small view would keep alive all that arrived with it. */
  unshared(frame: Buffer): Buffer {
    return frame.buffer.byteLength > 2 * frame.length ? this.#unread.copy(frame) : frame
  }

  handleMessage(data: Buffer, tag: number): void {
    if (this.#state === 'closed') return
    try {
      this.#route(kindOf(tag), argumentOf(tag), channelOf(tag), data)
    } catch (error) {
      const isViolation = error instanceof WeftError && error.code === 'ERR_PROTOCOL'
      const { remoteAddress } = this.link
      this.destroy(
        isViolation
          ? errorAt(remoteAddress, error.code, `the peer broke the protocol: ${error.message}`)
          : (error as Error),
      )
    }
  }

  destroy(reason: Error): void {
    this.link.destroy(reason)
    this.handleClose(reason)
  }

  handleClose(error: Error | undefined): void {
    if (this.#state === 'closed') return
    this.#state = 'closed'
    this.#unfinished.clear()
    this.writer.close(() => this.#handler.handleClose(error))
  }

  #route(kind: number, argument: number, channel: number, data: Buffer): void {
    const unfinished = this.#unfinished.size === 0 ? undefined : this.#unfinished.get(channel)
    if (unfinished) {
      this.#continue(unfinished, kind, channel, data)
    } else if (kind === FrameKind.Begin) {
      this.#begin(argument, channel, data)
    } else {
      this.#checkFrame(kind, data.length)
      this.#deliver(kind, argument, channel, data)
    }
  }

  #checkFrame(kind: number, length: number): void {
    expect((kind === FrameKind.Open) === (this.#state === 'opening'), 'OPEN is not its first frame, and only that')
    expect(kind === FrameKind.Open || kind > FrameKind.Abandon, 'it continues a frame that has not begun')
    expect(length <= (this.#handler.maxBytesOf(kind) ?? MAX_CONTROL_BYTES), 'a frame is too large')
  }

  #begin(argument: number, channel: number, data: Buffer): void {
    const [length, kind] = [readU32(data), data[4]]
    expect(length > 0 && kind < 16, 'BEGIN is malformed')
    expect(this.#unfinished.size < MAX_UNFINISHED_FRAMES, 'too many frames are unfinished')
    this.#checkFrame(kind, length)
    this.#unfinished.set(channel, { kind, argument, body: this.link.allocate(length), filled: 0 })
  }

  #continue(frame: UnfinishedFrame, kind: number, channel: number, data: Buffer): void {
    if (kind === FrameKind.Abandon) {
      this.#unfinished.delete(channel)
      return
    }
    expect(kind === FrameKind.Part, 'a frame interrupts another')
    expect(frame.filled + data.length <= frame.body.length, 'a part overruns its frame')
    // Otherwise whoever awaits a small frame would wait for every part that has come behind it.
    if (this.#hasDeliveredSincePart) this.link.yieldToPromises()
    this.#hasDeliveredSincePart = false
    frame.body.set(data, frame.filled)
    frame.filled += data.length
    if (frame.filled < frame.body.length) return
    this.#unfinished.delete(channel)
    this.#deliver(frame.kind, frame.argument, channel, frame.body)
  }

  #deliver(kind: number, argument: number, channel: number, body: Buffer): void {
    if (kind !== FrameKind.Open) {
      this.#hasDeliveredSincePart = true
      this.#handler.handleFrame(kind, argument, channel, body)
      return
    }
    expect(this.#state === 'opening', 'it has opened twice')
    this.peerMaxBytes = readU32(body)
    this.#state = 'open'
    this.#handler.handleOpen(body.subarray(4))
  }
}
