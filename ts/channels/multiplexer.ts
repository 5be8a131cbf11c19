// One connection as channels of frames: opens it, passes its frames on, and drops a peer that breaks the rules.
import { BufferPool } from '../common/buffers'
import { errorAt, WeftError } from '../common/errors'
import { Body } from './body'
import type { Link } from './link'
import { Outbox } from './outbox'
import { argumentOf, CONNECTION, channelOf, expect, kindOf, MAX_CONTROL_BYTES, OPEN, readU32, u32 } from './wire'

/** A pattern's end of one connection. It refuses a frame by throwing. */
export interface FrameHandler {
  /** The most bytes that a frame of this kind may have, or undefined if it carries no value or message. */
  maxBytesOf(kind: number): number | undefined
  /** Gets what the pattern has added to the peer's OPEN. */
  handleOpen(additions: Buffer): void
  handleFrame(kind: number, argument: number, channel: number, body: Buffer): void
  /** Called once, with no error if the close was graceful. The outbox still has the frames that never left. */
  handleClose(error: Error | undefined): void
}

export class Multiplexer {
  readonly link: Link
  readonly outbox: Outbox
  /** The largest value or message that the peer accepts, once it has opened. */
  peerMaxBytes = 0
  readonly #handler: FrameHandler
  readonly #unread = new BufferPool()
  #state: 'opening' | 'open' | 'closed' = 'opening'

  constructor(link: Link, handler: FrameHandler) {
    this.link = link
    this.#handler = handler
    this.outbox = new Outbox(link, (reason) => link.soon(() => this.destroy(reason)))
  }

  open(maxBytes: number, additions: Uint8Array[] = []): void {
    const body = new Body([u32(maxBytes), ...additions])
    this.outbox.send(OPEN, 0, CONNECTION, body)
    body.release()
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
    this.outbox.handleClose(() => this.#handler.handleClose(error))
  }

  #route(kind: number, argument: number, channel: number, body: Buffer): void {
    expect((kind === OPEN) === (this.#state === 'opening'), 'OPEN is not its first frame, and only that')
    expect(body.length <= (this.#handler.maxBytesOf(kind) ?? MAX_CONTROL_BYTES), 'a frame is too large')
    if (kind !== OPEN) {
      this.#handler.handleFrame(kind, argument, channel, body)
      return
    }
    this.peerMaxBytes = readU32(body)
    this.#state = 'open'
    this.#handler.handleOpen(body.subarray(4))
  }
}
