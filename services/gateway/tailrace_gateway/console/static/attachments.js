// The images that were pasted, dropped or picked, and that the next message will carry.

import { button, byId, element } from "./dom.js";

const TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];

export class Attachments {
  constructor() {
    this.urls = [];
    this.reading = Promise.resolve(); // Files are read one after another, to keep their order.
    const picker = byId("picker");
    picker.accept = TYPES.join(",");
    picker.onchange = () => {
      this.add(picker.files);
      picker.value = "";
    };
    byId("attach").onclick = () => picker.click();
    const view = byId("chat-view");
    view.ondragover = (event) => {
      if (event.dataTransfer.types.includes("Files")) event.preventDefault();
    };
    view.ondrop = (event) => this.takeFiles(event, event.dataTransfer);
    byId("message").onpaste = (event) => {
      // A spreadsheet also offers a picture of the text that was copied.
      const { types } = event.clipboardData;
      const isRichText = types.includes("text/plain") && types.includes("text/html");
      if (!isRichText) this.takeFiles(event, event.clipboardData);
    };
  }

  takeFiles(event, transfer) {
    if (!transfer.files.length) return;
    event.preventDefault();
    this.add(transfer.files);
  }

  add(files) {
    byId("attachment-error").textContent = "";
    for (const file of files) {
      this.reading = this.reading.then(async () => {
        try {
          const url = await dataUrlOf(file);
          this.set([...this.urls, url]);
        } catch (error) {
          byId("attachment-error").textContent = `${file.name}: ${error.message}`;
        }
      });
    }
  }

  set(urls) {
    this.urls = urls;
    const items = urls.map((url, index) => {
      const remove = button("Remove", () => this.set(this.urls.toSpliced(index, 1)));
      remove.ariaLabel = `Remove image ${index + 1}`;
      return element("li", {}, thumbnail(url, index), remove);
    });
    byId("attachments").replaceChildren(...items);
    if (!urls.length) byId("attachment-error").textContent = "";
  }
}

export function thumbnail(url, index) {
  return element("img", { className: "thumbnail", src: url, alt: `Image ${index + 1}` });
}

function dataUrlOf(file) {
  return new Promise((resolve, reject) => {
    if (!TYPES.includes(file.type)) throw new Error("it is not a PNG, JPEG, WebP or GIF image.");
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}
