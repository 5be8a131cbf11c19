import { expect } from '../channels/wire'
import { errorAt, throwToCaller, type WeftError } from '../common/errors'
import { type Deferred, deferred } from '../common/promises'
import { Queue } from '../common/queue'
import type { Address } from '../common/types'
import { Decoder } from '../values/decode'
import type { CallChannel } from './call-channel'
import {
  costOfItem,
  decodeValue,
  FIRST_STREAM_WINDOW,
  LARGEST_STREAM_WINDOW,
  LEAST_ITEM_COST,
  unreadable,
} from './wire'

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

/**
 * The credit that the request streams of one connection share. A client may not go into debt, so its server holds no more
 * unread items than it has given credit for. A server may, as its caller has chosen how many streams to read.
 */
export interface ItemBudget {
  spareBytes: number
}

/** Holds a stream's items until they are read, and gives credit as they are. Not a generator, which would be slower. */
export class ItemReceiver {
  hasReceived = false
  readonly #origin: ItemOrigin
  /** Most wait undecoded, as a value can take far more memory than its bytes. */
  readonly #items = new Queue<Buffer | Step>()
  /** Whether all items so far have been fit to wait decoded. */
  #decodesEarly = true
  readonly #readers = new Queue<Deferred<Step | Promise<Step>>>()
  #window = FIRST_STREAM_WINDOW
  readonly #budget: ItemBudget | undefined
  /** The sender's, as of the last item. */
  #credit: number
  #unread = 0
  #needed = 0
  /** What it has taken of the budget. */
  #committed = 0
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

  constructor(origin: ItemOrigin, budget?: ItemBudget) {
    this.#origin = origin
    this.#budget = budget
    this.#credit = budget ? 0 : FIRST_STREAM_WINDOW
  }

  handleItem(item: Buffer, channel: CallChannel): void {
    if (this.#end) return
    const cost = costOfItem(item.length, this.#needed)
    expect(this.#credit >= (this.#budget ? cost : 1), 'it has sent an item without credit')
    this.hasReceived = true
    this.#credit -= cost
    this.#needed = 0
    const reader = this.#readers.shift()
    if (!reader) {
      this.#items.push(this.#tryDecodeEarly(item) ?? channel.unshared(item))
      this.#unread += costOfItem(item.length)
    }
    this.topUp()
    reader?.resolve(this.#stepOf(item))
  }

  /** An item that takes no more memory than it costs, and shares none, may wait decoded. That spares copying its bytes. */
  #tryDecodeEarly(item: Buffer): Step | undefined {
    if (!this.#decodesEarly || item.length >= LEAST_ITEM_COST) return undefined
    try {
      const decoder = new Decoder(item)
      const value = decoder.decode('item', unreadable)
      if (decoder.footprint <= LEAST_ITEM_COST && !decoder.hasViews) return { value, done: false }
    } catch {
      // Its reader gets the error, after the items before it.
    }
    this.#decodesEarly = false
    return undefined
  }

  handleNeed(cost: number): void {
    this.#needed = Math.max(this.#needed, cost)
    this.topUp()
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
    this.#dropUnread()
    this.#end = undefined
    this.#finish({ reject })
  }

  #finish(end: End): void {
    this.#end ??= end
    this.#commit()
    for (const reader of this.#readers.drain()) this.#afterLastItem().then(reader.resolve, reader.reject)
  }

  #afterLastItem(): Promise<Step> {
    const end = this.#end ?? {}
    this.#end = {}
    return end.reject?.() ?? Promise.resolve(DONE)
  }

  #next(): Promise<Step> {
    const item = this.#items.shift()
    if (item) {
      this.#unread -= item instanceof Uint8Array ? costOfItem(item.length) : LEAST_ITEM_COST
      this.topUp()
      return this.#origin.pause()?.then(() => this.#stepOf(item)) ?? Promise.resolve(this.#stepOf(item))
    }
    if (this.#end) return this.#afterLastItem()
    const { promise } = this.#readers.push(deferred()).value
    this.#hasWaitedSinceGrant = true
    this.topUp()
    return promise as Promise<Step>
  }

  #stepOf(item: Buffer | Step): Step | Promise<never> {
    if (!(item instanceof Uint8Array)) return item
    try {
      return { value: decodeValue(item, 'item'), done: false }
    } catch (error) {
      this.#stopReading()
      return Promise.reject(errorAt(this.#origin.remoteAddress, 'ERR_PROTOCOL', (error as Error).message))
    }
  }

  /**
   * Gives credit once half of the window is free, and widens the window if the reader has had to wait. It takes a quarter at
   * most of what the budget has to spare. A reader that waits gets its next item whatever is spare.
   */
  topUp(): void {
    this.#commit()
    if (this.#end) return
    const spare = this.#budget?.spareBytes ?? Infinity
    const room = this.#window - this.#credit - this.#unread
    let credit = 0
    if (2 * room >= this.#window) {
      const widening = this.#hasWaitedSinceGrant ? Math.min(this.#window, LARGEST_STREAM_WINDOW - this.#window) : 0
      this.#window += widening
      this.#hasWaitedSinceGrant = false
      credit = Math.min(room + widening, Math.floor(spare / 4))
    }
    const isAwaited = this.#readers.size > 0
    const lack = Math.max(this.#needed, isAwaited ? LEAST_ITEM_COST : 0) - this.#credit
    if (isAwaited || (this.#unread === 0 && lack <= spare)) credit = Math.max(credit, lack)
    if (credit <= 0) return
    this.#credit += credit
    this.#commit()
    this.#origin.grantCredit(credit)
  }

  #commit(): void {
    if (!this.#budget) return
    const committed = this.#unread + (this.#end ? 0 : this.#credit)
    this.#budget.spareBytes += this.#committed - committed
    this.#committed = committed
  }

  #dropUnread(): void {
    this.#items.clear()
    this.#unread = 0
  }

  #stopReading(): void {
    this.#dropUnread()
    this.#end = {}
    this.end()
    this.#origin.handleReturn()
  }
}
