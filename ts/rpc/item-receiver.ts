import { errorAt, throwToCaller, type WeftError } from '../common/errors'
import { type Deferred, deferred } from '../common/promises'
import { Queue } from '../common/queue'
import type { Address } from '../common/types'
import { expect } from '../frames/wire'
import { decodeValue } from '../values/decode'
import type { CallChannel } from './call-channel'
import { costOfItem, FIRST_STREAM_WINDOW, LARGEST_STREAM_WINDOW } from './wire'

type Step = IteratorResult<unknown, undefined>

/** What the reader is still to be thrown, if anything. */
interface End {
  reject?(): Promise<never>
}

const DONE: Step = { value: undefined, done: true }

/** Where a stream's items come from. */
export interface ItemOrigin {
  readonly remoteAddress: Address
  grantCredit(credit: number): void
  /** As `Link.pause`. */
  pause(): Promise<void> | undefined
  /** The reader wants no more. */
  handleReturn(): void
}

/** Holds a stream's items until they are read, and gives credit as they are. Not a generator, which would be slower. */
export class ItemReceiver {
  hasReceived = false
  readonly #origin: ItemOrigin
  /** Undecoded, as a value can take far more memory than its bytes. */
  readonly #items = new Queue<Buffer>()
  readonly #readers = new Queue<Deferred<Step | Promise<Step>>>()
  #window = FIRST_STREAM_WINDOW
  /** The sender's, as of the last item. */
  #credit = FIRST_STREAM_WINDOW
  #readSinceGrant = 0
  #hasWaitedSinceGrant = false
  /** Set once no more will come. */
  #end: End | undefined

  /** What the user sees of it. */
  readonly iterator: AsyncIterableIterator<unknown> = {
    next: () => this.#next(),
    return: async () => {
      this.#stopReading()
      return DONE
    },
    [Symbol.asyncIterator]() {
      return this
    },
  }

  constructor(origin: ItemOrigin) {
    this.#origin = origin
  }

  handleItem(item: Buffer, channel: CallChannel): void {
    if (this.#end) return
    expect(this.#credit > 0, 'it has sent an item without credit')
    this.hasReceived = true
    this.#credit -= costOfItem(item.length)
    const reader = this.#readers.shift()
    if (reader) reader.resolve(this.#read(item))
    else this.#items.push(channel.unshared(item))
  }

  end(): void {
    this.#finish({})
  }

  /** The reader gets the error after the items that have come. */
  fail(error: WeftError): void {
    this.#finish({ reject: () => throwToCaller(error) })
  }

  /** The reader's next step is what `reject` gives. */
  abort(reject: () => Promise<never>): void {
    this.#items.clear()
    this.#end = undefined
    this.#finish({ reject })
  }

  #finish(end: End): void {
    this.#end ??= end
    for (const reader of this.#readers.drain()) this.#afterLastItem().then(reader.resolve, reader.reject)
  }

  #afterLastItem(): Promise<Step> {
    const end = this.#end ?? {}
    this.#end = {}
    return end.reject?.() ?? Promise.resolve(DONE)
  }

  #next(): Promise<Step> {
    const item = this.#items.shift()
    if (item) return this.#origin.pause()?.then(() => this.#read(item)) ?? Promise.resolve(this.#read(item))
    if (this.#end) return this.#afterLastItem()
    this.#hasWaitedSinceGrant = true
    return this.#readers.push(deferred()).value.promise as Promise<Step>
  }

  #read(item: Buffer): Step | Promise<never> {
    this.#readSinceGrant += costOfItem(item.length)
    if (!this.#end && this.#readSinceGrant >= this.#window / 2) this.#grant()
    try {
      return { value: decodeValue(item), done: false }
    } catch (error) {
      this.#stopReading()
      return Promise.reject(errorAt(this.#origin.remoteAddress, 'ERR_PROTOCOL', (error as Error).message))
    }
  }

  /** A reader that has had to wait gets a wider window. */
  #grant(): void {
    const widening = this.#hasWaitedSinceGrant ? Math.min(this.#window, LARGEST_STREAM_WINDOW - this.#window) : 0
    const credit = this.#readSinceGrant + widening
    this.#window += widening
    this.#credit += credit
    this.#readSinceGrant = 0
    this.#hasWaitedSinceGrant = false
    this.#origin.grantCredit(credit)
  }

  #stopReading(): void {
    this.#items.clear()
    this.#end = {}
    this.end()
    this.#origin.handleReturn()
  }
}
