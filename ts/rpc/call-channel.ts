import type { Address } from '../common/types'
import { Body } from '../frames/body'
import type { Link } from '../frames/link'
import type { Multiplexer } from '../frames/multiplexer'
import { expect, readU32, u32 } from '../frames/wire'
import type { ItemSender } from './item-sender'
import { CallKind, checkSize, LARGEST_STREAM_WINDOW } from './wire'

/** Each stream has credit of its own. While this much waits for their connection, each may queue only one item. */
const MOST_STREAMED_AHEAD = 16 << 20

/** The channel of one call, at either end. */
export class CallChannel {
  readonly id: number
  /** The lane of the call that has it. */
  lane = 0
  readonly #multiplexer: Multiplexer

  constructor(multiplexer: Multiplexer, id: number) {
    this.#multiplexer = multiplexer
    this.id = id
  }

  get link(): Link {
    return this.#multiplexer.link
  }

  get remoteAddress(): Address {
    return this.#multiplexer.link.remoteAddress
  }

  send(kind: CallKind, argument = 0, body?: Body): void {
    this.#multiplexer.writer.send(kind, argument, this.id, body)
  }

  /** Throws if the peer would not accept it. */
  sendValue(kind: CallKind.Reply | CallKind.Item, value: Body): void {
    const name = kind === CallKind.Reply ? 'reply' : 'item'
    const tooLarge = checkSize(this.remoteAddress, name, value.length, this.#multiplexer.peerMaxBytes)
    if (tooLarge) throw tooLarge
    this.send(kind, 0, value)
  }

  /** Returns a promise if a stream must wait before it takes its next item. */
  untilRoom(): Promise<void> | undefined {
    const { writer } = this.#multiplexer
    return writer.queuedBytes < MOST_STREAMED_AHEAD ? undefined : writer.untilSent(this.id)
  }

  grantCredit(credit: number): void {
    this.send(CallKind.Credit, 0, new Body([u32(credit)]))
  }

  handleCredit(sender: ItemSender | undefined, frame: Buffer): void {
    expect(sender, 'it has given credit where there is no stream')
    const credit = sender.credit + readU32(frame)
    // What is still queued here cannot have been read. The last 64 KiB are for the small frames among it.
    const ahead = credit + this.#multiplexer.writer.queuedBytesOn(this.id)
    expect(ahead <= LARGEST_STREAM_WINDOW + 2 ** 16, 'it has given too much credit')
    sender.setCredit(credit)
  }

  unshared(frame: Buffer): Buffer {
    return this.#multiplexer.unshared(frame)
  }

  /** The body of its CALL, if that has not wholly left. */
  get unsentCall(): Body | undefined {
    return this.#multiplexer.writer.waitingOn(this.id).find(({ kind }) => kind === CallKind.Call)?.body
  }

  /** Returns the kinds of the frames that will never arrive. */
  discardQueued(): number[] {
    return this.#multiplexer.writer.discard(this.id)
  }
}
